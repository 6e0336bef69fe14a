"""``LoopCheckHook.watch`` checks hand-written loops, and leaves them as they were."""

import gc

import pytest
import torch
from torch import nn
from torchrl import modules
from torchrl.collectors import Collector

import torchrl_ext as ext
from tests import tiny
from tests.checks import own_loops
from tests.checks.faults.parts import mlp, wrap
from tests.checks.own_loops import Unwatched, dqn, ppo, sac, stock_ppo, td3
from torchrl_ext.common.observers import OBSERVERS
from torchrl_ext.host.modules import has_gradient_hooks

pytestmark = pytest.mark.filterwarnings("ignore")

SOUND = [
    (ppo, "", "good actions become more likely"),
    (ppo, "frames are stacked", "episodes start afresh"),
    (ppo, "memory is cleared", "episodes start afresh"),
    (stock_ppo, "", "evaluation: it is of the trained greedy policy"),
    (stock_ppo, "fast", "a plain loop gives the same returns"),
    (stock_ppo, "workers", "workers get the learner's weights"),
    (dqn, "", "target networks: they follow"),
    (dqn, "copies are rare", "your own code may update it later"),
    (sac, "", "the actor's loss spares the critic"),
    (td3, "", "each gradient reaches one step"),
    (td3, "called whole for each part", "5 rollouts and 40 updates"),
    (td3, "fast", "they apply gamma"),
]
PLANTED = [
    (ppo, "done masks the next value", "truncation taken for termination", "truncated steps"),
    (ppo, "sums run forwards", "targets are not returns", "summed forwards"),
    (ppo, "sums cross episodes", "bootstraps past terminations", "runs on"),
    (ppo, "values are on another scale", "advantage is not return less value", "plus -1 times"),
    (ppo, "there is no baseline", "advantage is not return less value", "is 1 times"),
    (ppo, "old log-prob is new", "loss ignores an input", "stays exactly 1"),
    (ppo, "the maximum is taken", "clipping on the wrong side", ""),
    (ppo, "entropy is punished", "objective has the wrong sign", "lowers the policy's entropy"),
    (ppo, "gain is minimised", "objective has the wrong sign", "cosine 1.00"),
    (ppo, "critic ends in a ReLU", "critic cannot reach its targets", "range of 0 to"),
    (ppo, "softmax over the batch", "network mixes rows", "in Softmax"),
    (ppo, "pixels are raw", "inputs badly scaled", "not normalised"),
    (ppo, "pixels are scaled twice", "inputs badly scaled", "tiny"),
    (ppo, "frames outlive a reset", "memory outlives the episode", "frame stack"),
    (ppo, "memory is kept", "memory outlives the episode", "'mean'"),
    (ppo, "rate is negative", "steps go uphill", "the lowest is -0.01"),
    (ppo, "seeded in the loop", "random state repeats", "torch's"),
    (ppo, "half is drawn", "rows lost", "last third"),
    (ppo, "optimizer is rebuilt", "optimizer state lost", "8 trainable tensors"),
    (ppo, "zero_grad is missing", "gradients accumulate", "8 trainable tensors"),
    (ppo, "zero_grad comes late", "gradients discarded", "20 of 20"),
    (ppo, "step comes twice", "weights stepped twice", "8 trainable tensors"),
    (stock_ppo, "entropy is subtracted", "objective has the wrong sign", "entropy"),
    (stock_ppo, "critic is a copy", "estimator has a stale critic", "after 10 updates"),
    (stock_ppo, "estimated on minibatches", "advantages on shuffled rows", "GAE"),
    (stock_ppo, "workers get no weights", "collector has stale weights", "in 4 rollouts"),
    (stock_ppo, "evaluation borrows", "evaluation in the training environment", ""),
    (stock_ppo, "evaluation moves statistics", "evaluation changes the training", "statistics"),
    (stock_ppo, "evaluation is stale", "evaluation of another policy", "first weights"),
    (stock_ppo, "evaluation is raw", "evaluation of another policy", "normalise"),
    (dqn, "target is an alias", "target is the network", "lagging and network"),
    (dqn, "tau is 0.995", "target is the network", "tau = 0.995"),
    (dqn, "target starts elsewhere", "target starts elsewhere", "lagging"),
    (dqn, "target is unused", "target network unused", "lagging"),
    (dqn, "future is subtracted", "targets are not returns", "opposite signs"),
    (dqn, "greedy action is trained", "loss ignores an input", "'action'"),
    (dqn, "averaged the wrong way", "weights overwritten", "19 of 20 times"),
    (dqn, "target is forgotten", "target never updated", "lagging is unchanged after 40 updates"),
    (dqn, "mask is inverted", "bootstraps past terminations", "moves with the next observation"),
    (dqn, "last rows are stored again", "repeated rows", "10 of 160"),
    (dqn, "epsilon stays", "exploration not annealed", "from 1 to 1"),
    (dqn, "evaluation explores", "evaluation explores", "actions are random"),
    (sac, "twins", "identical twins", "critics.1.0.weight is still equal to critics.0.0.weight"),
    (sac, "sample for rsample", "loss ignores an input", "whatever the critic's weights"),
    (sac, "entropy is punished", "objective has the wrong sign", "lowers the policy's entropy"),
    (sac, "value is minimised", "objective has the wrong sign", "the critic's value of its"),
    (sac, "cleared after the step", "actor loss trains the critic", "8 trainable tensors"),
    (td3, "actor is never stepped", "weights never move", "actor_network_params"),
    (td3, "updater is never stepped", "target never updated", "after 40 updates"),
    (td3, "n-step flags stay", "bootstraps past terminations", "n-step rows"),
]
ALSO_FOUND = {
    "mask is inverted": {"targets are not returns"},
    "zero_grad comes late": {"weights never move"},
    "workers get no weights": {"ratio does not start at 1"},
}
# One fault of most stages, and two sound loops. The other cases are marked as slow.
QUICK = {
    (ppo, ""),
    (dqn, ""),
    (ppo, "frames outlive a reset"),
    (ppo, "done masks the next value"),
    (ppo, "softmax over the batch"),
    (ppo, "zero_grad is missing"),
    (dqn, "epsilon stays"),
    (dqn, "last rows are stored again"),
    (dqn, "target is forgotten"),
    (sac, "entropy is punished"),
}


def cases(table):
    return [
        pytest.param(
            program,
            how,
            *expected,
            id=f"{program.__name__}: {how or 'plain'}",
            marks=() if (program, how) in QUICK else pytest.mark.slow,
        )
        for program, how, *expected in table
    ]


def checked(program, how, *args, **kwargs):
    torch.manual_seed(0)
    check = ext.LoopCheckHook(*args, **kwargs)
    params = program(check, how)
    assert "trying it raised" not in " ".join(str(check).split())
    assert not OBSERVERS and not has_gradient_hooks(params)
    return check, params


@pytest.mark.parametrize(("program", "how", "said"), cases(SOUND))
def test_a_sound_loop_gives_no_finding_and_the_same_bits(program, how, said):
    check, watched = checked(program, how, "raise")
    random_state = torch.get_rng_state()
    assert said in " ".join(str(check).split())
    torch.manual_seed(0)
    assert all(map(torch.equal, watched, program(Unwatched(), how)))
    assert random_state.equal(torch.get_rng_state())


@pytest.mark.parametrize(("program", "how", "cause", "evidence"), cases(PLANTED))
def test_a_planted_fault_is_found_and_nothing_else(program, how, cause, evidence):
    found = {finding.cause: finding.evidence for finding in checked(program, how)[0].findings}
    assert found.keys() == {cause, *ALSO_FOUND.get(how, ())}
    assert evidence in found[cause]
    if "workers" in how:  # TorchRL would hang on its unused queues at exit
        gc.collect()


class Imitation(nn.Module):
    """Has a method that makes the whole update, as an agent does."""

    def __init__(self):
        super().__init__()
        self.network, self.reference = mlp(3, 2), mlp(3, 2)
        self.reference.load_state_dict(self.network.state_dict())
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.1)

    def error(self, batch):
        logits = self.network(batch["observation"])
        drift = logits - self.reference(batch["observation"]).detach()
        return nn.functional.cross_entropy(logits, batch["action"]) + drift.square().mean()

    def update(self, batch, clears=True):
        self.error(batch).backward()
        self.optimizer.step()
        if clears:
            self.optimizer.zero_grad()


@pytest.mark.slow
def test_an_offline_agent_is_judged_early_and_its_frozen_reference_is_no_target():
    def train(check):
        torch.manual_seed(0)
        agent, rows = Imitation(), wrap().rollout(64, break_when_any_done=False)
        with check.watch(None, agent, agent.optimizer):
            for _ in range(140):
                agent.update(rows[torch.randperm(64)[:16]])
            said = str(check)
        return said, agent.network.parameters()

    said, watched = train(ext.LoopCheckHook("raise"))
    assert said.startswith("LoopCheckHook watched 0 rollouts and 128 updates")
    assert "samples are independent" in said and "target" not in said
    assert all(map(torch.equal, watched, train(Unwatched())[1])) and not OBSERVERS


def imitate(check, rollouts, clears=True, policy=None, loss=None, after_update=lambda: None):
    agent = Imitation()
    actor = modules.QValueActor(policy or agent.network, spec=wrap().action_spec)
    collector = own_loops.collect(wrap(), actor, rollouts)
    with check.watch(collector, loss(agent) if loss else agent, agent.optimizer):
        for rollout in collector:
            for rows in torch.randperm(own_loops.ROWS).chunk(2):
                agent.update(rollout[rows], clears)
                after_update()
    return collector


def test_raising_stops_a_long_loop_early():
    updates = []
    with pytest.raises(RuntimeError, match=r"gradients accumulate: .* so .* Fix: "):
        imitate(ext.LoopCheckHook("raise"), 99, False, after_update=lambda: updates.append(1))
    assert len(updates) == 32 and not OBSERVERS


@pytest.mark.slow
def test_an_open_question_is_asked_again_when_the_block_ends():
    check, watching = ext.LoopCheckHook(), []
    with pytest.warns(UserWarning, match="stale weights: .* in about 40 updates") as caught:
        collector = imitate(
            check, 20, policy=mlp(3, 2), after_update=lambda: watching.append(len(OBSERVERS))
        )
    assert watching == [1] * 32 + [0] * 8
    assert [warning.filename for warning in caught if "stale" in str(warning.message)] == [__file__]
    assert collector.post_collect_hook is collector.pre_collect_hook is None


def test_a_finding_does_not_hide_the_error_that_ended_the_loop():
    fail = iter(range(8, -1, -1))
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="accumulate"):
        imitate(ext.LoopCheckHook("raise"), 9, False, after_update=lambda: 1 / next(fail))
    assert not OBSERVERS


def test_a_loss_that_is_never_called_is_said_to_be_unchecked():
    check = ext.LoopCheckHook()
    with pytest.warns(UserWarning, match="saw no call of the loss"):
        imitate(check, 3, False, loss=lambda agent: lambda batch: agent.error(batch))
    assert [finding.cause for finding in check.findings] == ["gradients accumulate"]
    assert "and 6 updates" in str(check)


def test_bad_arguments_are_refused_before_anything_is_watched():
    agent, collector = Imitation(), Collector(wrap(), frames_per_batch=4)
    wrong = {
        "a collector first, got Imitation": (agent, collector, agent.optimizer),
        "a loss module or function second, got Tensor": (
            collector,
            torch.ones(()),
            agent.optimizer,
        ),
        "optimizers after the loss, got NoneType": (collector, agent),
        "optimizers after the loss, got TensorDictReplayBuffer": (
            *(collector, agent, agent.optimizer, own_loops.replay()),
        ),
        "no parameters in the loss": (collector, abs, agent.optimizer),
    }
    for words, arguments in wrong.items():
        with (
            pytest.raises((TypeError, ValueError), match=words),
            ext.LoopCheckHook().watch(*arguments),
        ):
            pass
    check = ext.LoopCheckHook()
    check.register(tiny.ppo_trainer())
    with pytest.raises(ValueError, match="in use"), check.watch(collector, agent, agent.optimizer):
        pass
    assert not OBSERVERS and collector.post_collect_hook is None
