"""Check the ratio in a running loop, for ``LogProbCheckHook`` and for the loop check."""

from tensordict import TensorDictBase
from torchrl.objectives.value import VTrace

from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import estimator_in
from torchrl_ext.ratio.causes import History
from torchrl_ext.ratio.collected import NO_CHOICES, Collected
from torchrl_ext.ratio.log_probs import LogProbReport, check_batch
from torchrl_ext.ratio.scoring import Scorer, scorer_of_loss
from torchrl_ext.rules.policy_faults import active_dropout, batch_statistics
from torchrl_ext.rules.setup import Setup


def is_lag_expected(facts: Facts) -> bool:
    """Return whether the trainer's collector is asynchronous, or its estimator corrects for lag."""
    setup = Setup(facts)
    estimator = setup.estimator or estimator_in(setup.loss_estimator)
    return facts.lags or isinstance(estimator, VTrace)


class RatioWatch:
    """Remembers each rollout as it was collected, and checks its first minibatch against that.

    Args:
        loss: Any module or function. Its ``actor_network`` is scored, if it has one.
        collector: Any collector. Its ``policy`` is scored if the loss has no actor.
        lag_expected: Whether the collector is meant to act on older weights than the loss's.
        stepper: The optimization stepper, if there is one, since it may turn autocast on.
    """

    def __init__(
        self, loss: object, collector: object, lag_expected: bool, stepper: object = None
    ) -> None:
        self.loss, self.collector, self.stepper = loss, collector, stepper
        self.lag_expected = lag_expected
        self._history = History(None, lag_expected=lag_expected)
        self._latest_choices = NO_CHOICES

    def see_rollout(self, rollout: TensorDictBase) -> None:
        """Note a rollout before any op has changed it, and the modes that the policy acted in."""
        history, policy = self._history, self._acting_policy()
        history.rollout = Collected(self._scorer(), rollout, self._latest_choices)
        self._latest_choices = history.rollout.choices
        history.acted_with_dropout = bool(active_dropout(policy))
        history.acted_with_batch_norm = bool(batch_statistics(policy))

    def check(self, minibatch: TensorDictBase) -> LogProbReport:
        """Return the report on the first minibatch after a rollout, and let go of that rollout."""
        history = self._history
        history.acting_policy = self._acting_policy()
        report = check_batch(self._scorer(), minibatch, history)
        history.rollout = None
        history.has_passed |= report.ok
        return report

    def expects(self, report: LogProbReport) -> bool:
        """Return whether ``report`` shows only the lag that this loop is meant to have."""
        return self.lag_expected and report.cause == "lag"

    def _acting_policy(self) -> object:
        return getattr(self.collector, "policy", None)

    def _scorer(self) -> Scorer:
        return scorer_of_loss(self.loss, self.collector, self.stepper)
