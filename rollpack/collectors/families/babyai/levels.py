"""The 39 BabyAI levels of the JAT dataset. The returns are from jat/eval/rl/scores_dict.json in huggingface/jat."""

from typing import NamedTuple


class Level(NamedTuple):
    id: str
    random_return: float
    expert_return: float


# JAT ran v0 of Unlock and of GoToImpUnlock, which minigrid has since replaced.
LEVELS = {
    "babyai_action_obj_door": Level("BabyAI-ActionObjDoor-v0", 0.373, 0.987),
    "babyai_blocked_unlock_pickup": Level("BabyAI-BlockedUnlockPickup-v0", 0.001, 0.947),
    "babyai_boss_level": Level("BabyAI-BossLevel-v0", 0.062, 0.942),
    "babyai_boss_level_no_unlock": Level("BabyAI-BossLevelNoUnlock-v0", 0.056, 0.943),
    "babyai_find_obj_s5": Level("BabyAI-FindObjS5-v0", 0.077, 0.945),
    "babyai_go_to": Level("BabyAI-GoTo-v0", 0.131, 0.917),
    "babyai_go_to_door": Level("BabyAI-GoToDoor-v0", 0.452, 0.989),
    "babyai_go_to_imp_unlock": Level("BabyAI-GoToImpUnlock-v1", 0.071, 0.829),
    "babyai_go_to_local": Level("BabyAI-GoToLocal-v0", 0.162, 0.925),
    "babyai_go_to_obj": Level("BabyAI-GoToObj-v0", 0.134, 0.93),
    "babyai_go_to_obj_door": Level("BabyAI-GoToObjDoor-v0", 0.528, 0.991),
    "babyai_go_to_red_ball": Level("BabyAI-GoToRedBall-v0", 0.167, 0.925),
    "babyai_go_to_red_ball_grey": Level("BabyAI-GoToRedBallGrey-v0", 0.124, 0.917),
    "babyai_go_to_red_ball_no_dists": Level("BabyAI-GoToRedBallNoDists-v0", 0.136, 0.93),
    "babyai_go_to_red_blue_ball": Level("BabyAI-GoToRedBlueBall-v0", 0.124, 0.917),
    "babyai_go_to_seq": Level("BabyAI-GoToSeq-v0", 0.08, 0.939),
    "babyai_key_corridor": Level("BabyAI-KeyCorridor-v0", 0.0, 0.907),
    "babyai_mini_boss_level": Level("BabyAI-MiniBossLevel-v0", 0.07, 0.893),
    "babyai_move_two_across_s8n9": Level("BabyAI-MoveTwoAcrossS8N9-v0", 0.0, 0.964),
    "babyai_one_room_s8": Level("BabyAI-OneRoomS8-v0", 0.075, 0.918),
    "babyai_open": Level("BabyAI-Open-v0", 0.097, 0.952),
    "babyai_open_door": Level("BabyAI-OpenDoor-v0", 0.233, 0.988),
    "babyai_open_doors_order_n4": Level("BabyAI-OpenDoorsOrderN4-v0", 0.158, 0.987),
    "babyai_open_red_door": Level("BabyAI-OpenRedDoor-v0", 0.078, 0.915),
    "babyai_open_two_doors": Level("BabyAI-OpenTwoDoors-v0", 0.083, 0.983),
    "babyai_pickup": Level("BabyAI-Pickup-v0", 0.076, 0.916),
    "babyai_pickup_above": Level("BabyAI-PickupAbove-v0", 0.017, 0.908),
    "babyai_pickup_dist": Level("BabyAI-PickupDist-v0", 0.097, 0.856),
    "babyai_pickup_loc": Level("BabyAI-PickupLoc-v0", 0.085, 0.915),
    "babyai_put_next": Level("BabyAI-PutNextS7N4-v0", 0.002, 0.96),
    "babyai_put_next_local": Level("BabyAI-PutNextLocal-v0", 0.004, 0.915),
    "babyai_synth": Level("BabyAI-Synth-v0", 0.107, 0.934),
    "babyai_synth_loc": Level("BabyAI-SynthLoc-v0", 0.13, 0.94),
    "babyai_synth_seq": Level("BabyAI-SynthSeq-v0", 0.066, 0.947),
    "babyai_unblock_pickup": Level("BabyAI-UnblockPickup-v0", 0.077, 0.913),
    "babyai_unlock": Level("BabyAI-Unlock-v1", 0.032, 0.866),
    "babyai_unlock_local": Level("BabyAI-UnlockLocal-v0", 0.011, 0.978),
    "babyai_unlock_pickup": Level("BabyAI-UnlockPickup-v0", 0.0, 0.754),
    "babyai_unlock_to_unlock": Level("BabyAI-UnlockToUnlock-v0", 0.0, 0.964),
}
