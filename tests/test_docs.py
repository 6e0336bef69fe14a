"""The manual's snippets, links and lists, and every cell of its "Can I use?" table."""

import copy
import doctest
import re
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import ExplorationType, GymEnv, RenameTransform, set_exploration_type
from torchrl.trainers import ReplayBufferTrainer, Trainer, algorithms

import torchrl_ext as ext
from docs import list_findings
from tests import background, gyms, manual, tiny, watch
from tests.can_i_use import TABLE, on_the_fast_path
from tests.checks.faults import NOT_NAMED, REPORTED
from tests.manual import PAGES, ROOT
from tests.off_policy import Logs, add, make_trainer
from tests.stock_trainers import STOCK_TRAINERS, on_policy

# These pages' programs have tests of their own, here or in test_evaluating.py and test_hydra.py.
TESTED_WHOLE = {"README.md"} | {
    f"docs/{page}.md" for page in ("evaluating", "export", "hydra", "own-ops", "resuming")
}


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page == "docs/start.md" else pytest.mark.slow)
        for page in PAGES
        if manual.snippets(page) and page not in TESTED_WHOLE
    ],
)
def test_a_page_s_snippets_train_and_print_what_it_shows(page, in_a_new_folder):
    names = {}
    for snippet in manual.snippets(page):
        if snippet.program:
            names = {}
        manual.run(snippet, names)
        if "trainer.train()" in snippet.code:
            assert names["trainer"].optimizer.state, "no gradient step was made"
        if "FastUpdate(" in snippet.code:
            assert names["update"].fallback_reason is None


@pytest.mark.slow
def test_the_readme_s_program_learns_without_a_warning():
    [snippet] = manual.snippets("README.md")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # as Python does for libraries
        exec(manual.shortened(snippet.code, 6144), names := {})
    assert [str(warning.message) for warning in caught] == []
    with torch.no_grad():
        rollout = GymEnv("CartPole-v1").rollout(1000, names["actor"], break_when_any_done=False)
    # On average, episodes last at least twice the 22 steps of a random policy.
    assert rollout["next", "done"].sum() < 1000 / 44


def ppo_program(frames):
    """The names of the PPO program of "Get started", before it has any hook."""
    exec(manual.shortened(manual.without_hooks("ppo"), frames), names := {})
    return names


@pytest.mark.slow
def test_the_op_of_the_manual_limits_the_advantages_that_the_loss_sees():
    [snippet] = manual.snippets("docs/own-ops.md")
    names, largest = ppo_program(1024), []
    names["trainer"].loss_module.register_forward_pre_hook(
        lambda loss, args: largest.append(args[0]["advantage"].abs().max())
    )
    exec(snippet.code, names)
    assert max(largest) == 0.5


@pytest.mark.slow
def test_the_resuming_snippet_goes_on_where_it_stopped(in_a_new_folder):
    [snippet] = manual.snippets("docs/resuming.md")
    exec(snippet.code, ppo_program(1024))
    names, rollouts = ppo_program(2048), []
    names["trainer"].register_op("batch_process", rollouts.append)
    exec(snippet.code, names)
    steps = {int(state["step"]) for state in names["trainer"].optimizer.state.values()}
    assert (len(rollouts), steps) == (1, {32})


WITHOUT_TORCHRL = """
import sys
sys.modules.update(torchrl=None, tensordict=None, torchrl_ext=None)  # importing them now fails
{snippet}
torch.save(exported(observation=torch.load("raw.pt")), "actions.pt")
"""


@pytest.mark.slow
def test_the_exported_policy_acts_on_raw_observations_as_the_original_does(in_a_new_folder):
    train, export, load = manual.snippets("docs/export.md")
    names = {}
    for snippet in train, export:
        manual.run(snippet, names)

    # The original: the actor behind the environment's own normaliser. A copy of each observation
    # is taken before that.
    env = GymEnv("CartPole-v1")
    env = env.append_transform(RenameTransform(["observation"], ["raw"], create_copy=True))
    env = env.append_transform(names["normalizer"].frozen_copy())
    env.set_seed(0)
    rollout = env.rollout(256, break_when_any_done=False)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = names["actor"](rollout.select("observation"))["action"]
        without_normalizer = names["actor"](TensorDict(observation=rollout["raw"]))["action"]
    assert not torch.equal(without_normalizer, expected)

    torch.save(rollout["raw"], "raw.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_TORCHRL.format(snippet=load.code)], check=True)
    assert torch.equal(torch.load("actions.pt"), expected)


def anchors(text):
    """The anchors that a git host and Sphinx give to a page's headings."""
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, "CHANGELOG.md"]:
        source = ROOT / page
        for path, anchor in re.findall(
            r"\]\((?!http)([^#)]*)#?([^)]*)\)", source.read_text("utf-8")
        ):
            target = source.parent / path if path else source
            if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
                broken.append(f"{page}: {path}#{anchor}")
    assert broken == []


def test_the_list_of_findings_is_current():
    assert PAGES["docs/findings.md"] == list_findings.page(), "Run python docs/list_findings.py."


def test_the_manual_gives_the_share_of_reported_faults_that_the_loop_check_names():
    assert f"{len(REPORTED) - len(NOT_NAMED)} of {len(REPORTED)}" in PAGES["docs/checks.md"]


@pytest.mark.parametrize("name", ext.__all__)
def test_a_docstring_s_example_runs(name):
    trainer = make_trainer() if name.startswith(("Throttled", "TargetSync")) else tiny.ppo_trainer()
    if name == "explain":
        ext.EpochValueHook().register(trainer)
    given = {"trainer": trainer, "collector": trainer.collector, "actor": trainer.collector.policy}
    if name == "VectorCollector":
        leaning = TensorDictModule(
            lambda obs: (obs[..., 2] > 0).long(), ["observation"], ["action"]
        )
        given = {"actor": leaning}
    if name == "FastUpdate":
        minibatch = ext.FastGAE(gamma=0.9, lmbda=0.9, value_network=tiny.make_critic())(
            trainer.collector.next()
        )
        given = {
            "loss": trainer.loss_module,
            "optimizer": trainer.optimizer,
            "minibatch": minibatch,
        }
    [example] = doctest.DocTestFinder(recurse=False).find(
        getattr(ext, name), globs=vars(ext) | given
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_the_api_page_has_every_public_name():
    assert sorted(re.findall(r"auto(?:class|function):: (\w+)", PAGES["docs/api.md"])) == sorted(
        ext.__all__
    )


def in_two_processes(policy, **settings):
    return MultiSyncCollector([partial(tiny.Walk, 3)] * 2, policy, cat_results=0, **settings)


def vectorised(policy, **settings):
    return ext.VectorCollector(gyms.vector(), policy, **settings)


def plain():
    trainer = tiny.plain_trainer(optim_steps_per_batch=3)
    trainer.loss_module.make_value_estimator()
    return trainer


def estimating_in_the_collector(**settings):
    trainer, buffer = tiny.plain_trainer(optim_steps_per_batch=3, **settings), tiny.make_buffer()
    loss, estimator = trainer.loss_module, tiny.gae_for(trainer.loss_module)
    trainer.collector = Collector(
        tiny.Walk(),
        loss.actor_network,
        frames_per_batch=tiny.ROWS,
        replay_buffer=buffer,
        postproc=lambda rollout: estimator(rollout).reshape(-1),
    )
    trainer.register_op("process_optim_batch", ReplayBufferTrainer(buffer).sample)
    return trainer


def ppo_in_the_background(**kwargs):
    def in_a_thread(policy, **settings):
        return Collector(tiny.Walk(0), copy.deepcopy(policy), **settings)

    trainer = on_policy(collector=in_a_thread, owned=True, async_collection=True, **kwargs)
    trainer.total_frames = 10**9  # a number of frames may be reached before any update
    trainer.register_op("post_steps", trainer.request_stop)
    return trainer


# For each row, a trainer for the first two columns and one for the third.
ROWS = {
    **{f"`{name}`": [build] * 2 for name, build in STOCK_TRAINERS.items()},
    "a plain `Trainer`": [plain, partial(make_trainer, "plain")],
    "`Collector`": [on_policy, make_trainer],
    **{
        name: [partial(on_policy, collector=collector), partial(make_trainer, collector=collector)]
        for name, collector in {
            "`VectorCollector`": vectorised,
            "`MultiSyncCollector`": in_two_processes,
        }.items()
    },
    "a buffer that the collector fills": [
        partial(on_policy, owned=True),
        partial(make_trainer, owned=True),
    ],
    "`async_collection=True`": [
        partial(on_policy, owned=True, async_collection=True),
        partial(background.make_trainer, "thread", frames=24),
    ],
}
# Where the checks work and the value hooks do not, a trainer that needs no value hook.
WITHOUT_A_VALUE_HOOK = {
    "a buffer that the collector fills": estimating_in_the_collector,
    "`async_collection=True`": ppo_in_the_background,
}


@pytest.mark.slow
@pytest.mark.parametrize("row", TABLE)
def test_can_i_use(row):
    values, checks, pacing, *_ = TABLE[row]
    assert {values, checks} <= {"yes", "no"} and pacing in ("yes", "no", "target sync")
    on, off = ROWS[row]

    def works(trainer, *hooks):
        before, stats = watch.weights(trainer), ext.EpisodeStatsHook()
        with on_the_fast_path(trainer, TABLE[row]) as warned:
            ext.explain(add(trainer, *hooks, ext.LoopCheckHook("raise"), stats))
            trainer.train()
        assert not [warning.message for warning in warned if "ignore=" in str(warning.message)]
        assert not torch.equal(watch.weights(trainer), before)
        return trainer

    def is_refused(trainer, hook):
        with pytest.raises(ValueError):
            add(trainer, hook).train()
        assert trainer.collected_frames == 0

    kinds = [ext.EpochValueHook, ext.RolloutValueHook, ext.InLossValueHook]
    if values == "yes":
        assert checks == "yes"
        for kind in kinds[: 1 if "Multi" in row else 3]:
            check = ext.LogProbCheckHook()
            works(on(), kind(), check, ext.TargetKLHook(10))
            assert check.report.ok
    elif checks == "yes":
        trainer = WITHOUT_A_VALUE_HOOK[row](logger=Logs(), log_interval=0)
        check = ext.LogProbCheckHook()
        add(trainer, check, ext.TargetKLHook(10)).train()
        assert check.report.ok or (trainer.async_collection and check.report.cause == "lag")
        assert 0 < trainer.logger.values["target_kl/kl"][-1] < 10
    for hook in [kind() for kind in kinds] if values == "no" else []:
        is_refused(on(), hook)
    for hook in [ext.LogProbCheckHook(), ext.TargetKLHook(10)] if checks == "no" else []:
        is_refused(on(), hook)
    throttle = ext.ThrottledOptimizerHook(train_freq=2)
    if pacing == "yes":
        trainer = works(off(), throttle, ext.TargetSyncHook(4, "updates"))
        assert (throttle.updates, len(trainer.buffer)) == (12, 24)
    else:
        is_refused(off(), throttle)
    if pacing == "target sync":
        trainer, syncs = off(), []
        trainer.updater.listener = lambda: syncs.append(trainer.completed_steps)
        works(trainer, ext.TargetSyncHook(3, "updates"))
        assert syncs == [3, 6, 9, 12]
        is_refused(off(), ext.TargetSyncHook(3, "transitions"))
    elif values == pacing == "no":
        is_refused(off(), ext.TargetSyncHook(3, "updates"))
        works(off())


def test_can_i_use_lists_every_stock_trainer():
    exported = vars(algorithms).values()
    trainers = [cls for cls in exported if isinstance(cls, type) and issubclass(cls, Trainer)]
    assert (
        len(trainers) > 10
        and {f"`{cls.__name__}`" for cls in trainers} <= ROWS.keys() & TABLE.keys()
    )
