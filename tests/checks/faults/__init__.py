"""Faults that users of RL libraries have reported, each as a trainer with and without it.

``REPORTED`` holds them all by name. Importing the file of a subject lists its faults there.
"""

from tests.checks.faults import (
    collection,
    environments,
    exploration,
    losses,
    networks,
    optimizers,
    replay,
    returns,
    targets,
)
from tests.checks.faults.reports import REPORTED

NOT_NAMED = {
    "actor_delayed_by_a_zero_loss",
    "actor_follows_one_critic",
    "adapter_reads_cleared_rewards",
    "conservative_penalty_ignores_the_action",
    "delayed_value_taken_for_double_dqn",
    "dual_clip_on_positive_advantages",
    "epoch_ends_after_one_minibatch",
    "epsilon_is_spent_in_the_warm_up",
    "filler_rows_enter_the_normalisation",
    "first_arrival_ends_the_episode",
    "hard_copy_on_top_of_polyak",
    "importance_weights_are_inverted",
    "jacobian_squashes_the_action_again",
    "last_next_state_serves_every_row",
    "mean_is_squashed_twice",
    "minibatches_are_not_shuffled",
    "noise_is_drawn_from_the_unit_interval",
    "noise_never_reaches_the_collector",
    "normalised_pixels_cast_back_to_bytes",
    "normaliser_divides_only_the_mean",
    "one_surrogate_is_normalised",
    "padding_dilutes_the_mean",
    "projection_drops_exact_hits",
    "restore_discards_new_learning_rate",
    "returns_use_blank_advantages",
    "reward_is_the_total_so_far",
    "reward_precedes_the_move",
    "skipped_frames_lose_their_rewards",
    "target_gate_inside_update_gate",
}
"""The faults that the loop check does not name. The manual gives their number."""

__all__ = [
    "NOT_NAMED",
    "REPORTED",
    "collection",
    "environments",
    "exploration",
    "losses",
    "networks",
    "optimizers",
    "replay",
    "returns",
    "targets",
]
