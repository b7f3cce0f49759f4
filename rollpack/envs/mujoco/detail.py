"""Draws a scene with only as many triangles as its picture can show. This is `record.pixels.detail = "fast"`.

In software, a picture's time goes by its triangles, and MuJoCo draws the same ones at any size and distance.
Multisampling, textures and lights stay as they are, so edges are as smooth as with all of the triangles.

A context draws from runs of OpenGL display lists: one for round shapes, one for floors and one for meshes. It holds the
number at which each run begins, so it can be pointed to coarser ones for a single picture.

Thin files expand to the very pixels that were collected, so any change to what this draws needs a new value of the key.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mujoco
import numpy as np

FONT_SCALE = 100

_PLANE, _SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _MESH, _SDF, _NOTHING = (
    int(getattr(mujoco.mjtGeom, f"mjGEOM_{name}"))
    for name in ("PLANE", "SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "MESH", "SDF", "NONE")
)
_ROUND = frozenset({_SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER})
# A circle of n corners strays from the true one by r * (1 - cos(pi / n)). These keep that to a fifth of a pixel.
# Fewer than 12 slices would dull the highlights of thin limbs.
_SLICES_AND_STACKS_UP_TO_RADIUS = {2.5: (12, 4), 6: (12, 6), 10: (16, 8), 16: (20, 10)}
_FLOOR_TILES = 8
_FAINTEST_HIGHLIGHT = 1 / 255
# A mesh of level n has its vertices merged on a grid of 2**n cells to its radius. Level 0 is the mesh itself.
_LEVELS = 9
_FEWEST_FACES_TO_MERGE = 1000
_LEAST_KEPT = 0.85


class SufficientDetail:
    """Chooses the triangles of round shapes, floors and meshes for each picture, by how they appear in it."""

    def __init__(self, model: mujoco.MjModel, context: mujoco.MjrContext, size: Sequence[int]) -> None:
        self._context, self._size = context, size
        self._meshes = _MeshLevels(model, context)
        self._round_shapes = _round_shapes(model)
        self._coarse_floors = _coarse_floors(model)

    @contextmanager
    def applied_to(self, scene: mujoco.MjvScene) -> Iterator[None]:
        """Within this, the context draws the scene with fewer triangles."""
        sight = _Sight(scene, self._size)
        floors, largest_radius = [], 0.0
        for geom in scene.geoms[: scene.ngeom]:
            kind = geom.type
            if kind == _PLANE:
                floors.append(geom)
            elif kind in _ROUND:
                size = geom.size.tolist()
                radius = max(size) if kind == _ELLIPSOID else size[0]
                reach = radius if kind in (_SPHERE, _ELLIPSOID) else radius + size[2]
                largest_radius = max(largest_radius, radius * sight.scale_or_hide(geom, reach))
            elif kind in (_MESH, _SDF) and geom.dataid >= 0:
                mesh = geom.dataid // 2  # Each has a second list, for its hull.
                geom.dataid += self._meshes.offset_for(mesh, sight.scale_or_hide(geom, self._meshes.radii[mesh]))

        context = self._context
        own = context.baseBuiltin, context.basePlane
        if shapes := next((shapes for limit, shapes in self._round_shapes if largest_radius <= limit), None):
            context.baseBuiltin = _context_of(shapes).baseBuiltin
        if self._coarse_floors and not any(map(sight.may_see_highlight_on, floors)):
            context.basePlane = _context_of(self._coarse_floors).basePlane
            for floor in floors:
                floor.specular = 0  # A large tile would spread a highlight from out of sight into the picture.
        try:
            yield
        finally:
            context.baseBuiltin, context.basePlane = own


class _Sight:
    """What a scene's camera can see, and how large."""

    def __init__(self, scene: mujoco.MjvScene, size: Sequence[int]) -> None:
        height, width = size
        left_eye, right_eye = scene.camera
        self._scene = scene
        self._eye = ((left_eye.pos + right_eye.pos) / 2).tolist()
        self._forward, self._up = left_eye.forward.tolist(), left_eye.up.tolist()
        (a, b, c), (x, y, z) = self._forward, self._up
        self._right = [b * z - c * y, c * x - a * z, a * y - b * x]
        self._near, top, bottom = left_eye.frustum_near, left_eye.frustum_top, left_eye.frustum_bottom
        self._is_orthographic = getattr(left_eye, "orthographic", False)
        self._scale_at_near_plane = height / (top - bottom)
        half_width = getattr(left_eye, "frustum_width", 0) or (top - bottom) / 2 * width / height
        centre = (left_eye.frustum_center + right_eye.frustum_center) / 2
        self._slopes = (abs(centre) + half_width) / self._near, max(top, -bottom) / self._near

    def scale_or_hide(self, geom: mujoco.MjvGeom, reach: float) -> float:
        """The most pixels that a metre takes within `reach` of the geom. One out of sight gets 0, and is hidden."""
        if self._is_orthographic:
            return float(self._scale_at_near_plane)
        offset = [there - here for there, here in zip(geom.pos.tolist(), self._eye, strict=True)]
        depth = _dot(offset, self._forward)
        for axis, slope in zip((self._right, self._up), self._slopes, strict=True):
            if abs(_dot(offset, axis)) - slope * depth > reach * math.hypot(1, slope):
                geom.type = _NOTHING
                return 0
        return float(self._scale_at_near_plane * self._near / max(depth - reach, self._near))

    def may_see_highlight_on(self, floor: mujoco.MjvGeom) -> bool:
        """Whether the mirror image of a distant light is near enough to the picture to brighten some of it."""
        if self._is_orthographic:
            return bool(floor.specular)
        normal = floor.mat[:, 2].tolist()
        to_corner = math.atan(math.hypot(*self._slopes))
        for light in self._scene.lights[: self._scene.nlight]:
            direction = light.dir.tolist()
            incidence = _dot(direction, normal)
            mirror_image = [2 * incidence * up - along for up, along in zip(normal, direction, strict=True)]
            cosine = _dot(mirror_image, self._forward) / math.hypot(*direction)
            angle = max(math.acos(min(max(cosine, -1), 1)) - to_corner, 0)
            # This is OpenGL's formula, to whose exponent MuJoCo gives 128 times the shininess.
            brightness = max(light.specular.tolist()) * floor.specular * math.cos(angle / 2) ** (128 * floor.shininess)
            if incidence < 0 and brightness > _FAINTEST_HIGHLIGHT:
                return True
        return False


class _MeshLevels:
    """Gives a context each large mesh at several levels of detail. A level is made at its first use."""

    def __init__(self, model: mujoco.MjModel, context: mujoco.MjrContext) -> None:
        self._model, self._context = model, context
        self.radii = [float(np.linalg.norm(_vertices(model, mesh), axis=1).max()) for mesh in range(model.nmesh)]
        self._uploaded: set[tuple[int, int]] = set()
        self._lists_per_level: int = context.rangeMesh
        if model.nmesh:
            from OpenGL import GL  # It must wait until a backend has been chosen.

            GL.glDeleteLists(context.baseMesh, context.rangeMesh)
            context.rangeMesh *= _LEVELS
            context.baseMesh = GL.glGenLists(context.rangeMesh)

    def offset_for(self, mesh: int, scale: float) -> int:
        """Where the mesh lies with cells of about a pixel, counted from level 0. `scale` is in pixels a metre."""
        if not scale:
            return 0
        level = max(1, round(math.log2(self.radii[mesh] * scale)))
        if level >= _LEVELS or self._model.mesh_facenum[mesh] < _FEWEST_FACES_TO_MERGE:
            level = 0
        offset = level * self._lists_per_level
        if (mesh, level) not in self._uploaded:
            self._context.baseMesh += offset
            with _merged(self._model, mesh, self.radii[mesh] / 2**level if level else 0):
                mujoco.mjr_uploadMesh(self._model, self._context, mesh)
            self._context.baseMesh -= offset
            self._uploaded.add((mesh, level))
        return offset


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return one[0] * other[0] + one[1] * other[1] + one[2] * other[2]


def _round_shapes(model: mujoco.MjModel) -> list[tuple[float, str]]:
    """The XML for coarser round shapes than the model's, each with the largest radius in pixels that it suits."""
    quality = model.vis.quality
    # Boxes and the haze are in the same run of lists, and stay as they are.
    others = f'numquads="{quality.numquads}"/><map haze="{model.vis.map.haze}"/>'
    return [
        (limit, f'<visual><quality numslices="{slices}" numstacks="{stacks}" {others}</visual>')
        for limit, (slices, stacks) in _SLICES_AND_STACKS_UP_TO_RADIUS.items()
        if slices < quality.numslices and stacks <= quality.numstacks
    ]


def _coarse_floors(model: mujoco.MjModel) -> str | None:
    """The XML for the model's planes with few tiles, if that can look the same.

    OpenGL lights the corners of each tile. Distant lights give them all the same, apart from highlights.
    """
    if hasattr(model, "light_directional"):
        are_distant = model.light_directional
    else:
        are_distant = model.light_type == mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
    sizes = model.geom_size[model.geom_type == _PLANE]
    tiles = 2 * sizes[:, :2].max(axis=1) / _FLOOR_TILES
    # A size of 0 makes a plane endless, and its tiles then follow from its texture.
    if not np.all(are_distant) or not sizes.all() or (sizes[:, 2] >= tiles).all():
        return None
    planes = [f'<geom type="plane" size="{x} {y} {tile}"/>' for (x, y, _), tile in zip(sizes, tiles, strict=True)]
    return f"<worldbody>{''.join(planes)}</worldbody>"


@functools.cache
def _context_of(elements: str) -> mujoco.MjrContext:
    """A context that is only there for its display lists, which all cameras of a process share."""
    model = mujoco.MjModel.from_xml_string(f"<mujoco>{elements}</mujoco>")
    model.vis.quality.shadowsize = 0
    model.vis.global_.offheight = model.vis.global_.offwidth = 1
    return mujoco.MjrContext(model, FONT_SCALE)


def _vertices(model: mujoco.MjModel, mesh: int) -> np.ndarray:
    return np.asarray(model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]])


@contextmanager
def _merged(model: mujoco.MjModel, mesh: int, cell: float) -> Iterator[None]:
    """Within this, the model has the mesh as `merge_vertices` gives it. A cell of 0 leaves it as it is."""
    rows = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
    vertices = _vertices(model, mesh)
    by_face = [model.mesh_face[rows], model.mesh_facenormal[rows], model.mesh_facetexcoord[rows]]
    originals = [(array, array.copy()) for array in (vertices, *by_face, model.mesh_facenum)]
    if cell:
        vertices[:], kept = merge_vertices(vertices, by_face[0], cell)
        model.mesh_facenum[mesh] = len(kept)
        for array in by_face:
            array[: len(kept)] = array[kept]
    yield
    for array, original in originals:
        array[:] = original


def merge_vertices(vertices: np.ndarray, faces: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """Moves each vertex to the mean of those in its cell of a grid. Also gives the faces that are still triangles.

    A bar that is thinner than a cell would vanish, so the grid is made finer until little area or volume is lost.
    """
    corners = np.floor(vertices.astype(np.float64) / cell)
    cells = np.unique(corners, axis=0, return_inverse=True)[1].ravel()
    means = np.stack([np.bincount(cells, axis) / np.bincount(cells) for axis in vertices.T], axis=1)
    merged = cells[faces]
    if (_area_and_volume(means[merged]) < _LEAST_KEPT * _area_and_volume(vertices[faces].astype(np.float64))).any():
        return merge_vertices(vertices, faces, cell / 2)
    return means[cells], np.flatnonzero((merged != np.roll(merged, 1, axis=1)).all(axis=1))


def _area_and_volume(triangles: np.ndarray) -> np.ndarray:
    first, second, third = triangles.swapaxes(0, 1)
    normals = np.cross(second - first, third - first)
    return np.array([np.linalg.norm(normals, axis=1).sum() / 2, abs((normals * first).sum()) / 6])
