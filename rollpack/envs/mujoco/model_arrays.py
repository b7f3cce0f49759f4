"""The arrays of a MuJoCo model that `env.vary.model` may scale. Recipes are checked against them without MuJoCo.

They are those that MuJoCo's manual calls safe to change once a model is compiled, and for which a factor makes sense.
"""

_COLOURS = ("geom_rgba", "site_rgba", "mat_rgba", "light_ambient", "light_diffuse", "light_specular")
# A factor must be above 0 for these.
POSITIVE = (
    "body_mass",
    "body_inertia",
    "geom_size",
    "geom_solref",
    "site_size",
    "jnt_range",
    "jnt_solref",
    "tendon_range",
    "actuator_dynprm",
    "actuator_forcerange",
    "cam_fovy",
    "opt.impratio",
)
# A factor of 0 turns these off.
NOT_NEGATIVE = (
    "geom_friction",
    "geom_margin",
    "pair_friction",
    "dof_armature",
    "dof_damping",
    "dof_frictionloss",
    "jnt_stiffness",
    "tendon_damping",
    "tendon_frictionloss",
    "tendon_stiffness",
    "body_gravcomp",
    "opt.density",
    "opt.viscosity",
    *_COLOURS,
)
# A negative factor reverses these.
SIGNED = (
    "actuator_gear",
    "actuator_gainprm",
    "actuator_biasprm",
    "body_ipos",
    "geom_pos",
    "site_pos",
    "cam_pos",
    "light_pos",
    "opt.gravity",
    "opt.wind",
)
ARRAYS = tuple(sorted(POSITIVE + NOT_NEGATIVE + SIGNED))

# The bounding volumes that find collisions depend on these.
BOUNDS_FOLLOW = ("geom_size", "geom_pos", "geom_margin", "body_ipos")
# A renderer reads these from the model.
VISIBLE = ("geom_size", "site_size", "cam_fovy", *_COLOURS)
