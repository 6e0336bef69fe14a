"""What ``ResumeHook`` does with its folder, its settings and its logs."""

import shutil
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchrl.checkpoint import Checkpoint, CheckpointRotation
from torchrl.record import CSVLogger, TensorboardLogger
from torchrl.trainers import CountFramesLog

from tests import watch
from tests.off_policy import add, make_buffer
from tests.resume.programs import outcome
from tests.resume.small import FRAMES, ROLLOUT, STOP, dqn, stock, trained, wrapped
from tests.stock_trainers import STOCK_TRAINERS
from torchrl_ext import FastCollectHook, ResumeHook, explain
from torchrl_ext import ThrottledOptimizerHook as Throttle


def steps_saved(folder):
    return [int(path.name.removeprefix("checkpoint-")) for path in sorted(folder.glob("check*"))]


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("check*/**/*") if path.is_file()}


@pytest.fixture(scope="module")
def whole():
    return outcome(trained(dqn()))


@pytest.fixture(scope="module")
def first_life(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_life")
    trained(dqn(None, ResumeHook(folder, every=3 * ROLLOUT)), STOP)
    return folder


@pytest.fixture
def stopped(first_life, tmp_path):
    """The folder of a run that has saved after 24 transitions, and stopped after 48."""
    return shutil.copytree(first_life, tmp_path / "run")


@pytest.mark.parametrize("frame_skip", [1, 4])
@pytest.mark.slow
def test_it_saves_every_so_many_transitions_and_keeps_the_last(frame_skip, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    hook = ResumeHook("~/new/run", every=2.4e1, keep=2.0)
    trainer = trained(dqn(None, hook, frame_skip=frame_skip, total_frames=80 * frame_skip))
    assert steps_saved(tmp_path / "new/run") == [72 * frame_skip, 80 * frame_skip]
    assert trainer.checkpoint_rotation is None


def test_it_may_come_last_and_hooks_without_state_may_join(stopped, whole, capsys):
    trainer = add(dqn(progress_bar=True), FastCollectHook(), ResumeHook(stopped))
    said = " ".join(str(explain(trainer)).split())
    assert f"goes on from checkpoint-{STOP:012}" in said and "episodes go on" in said
    assert outcome(trained(trainer)) == whole
    assert f"{FRAMES}/{FRAMES}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "collector", [stock(), stock(total_frames=STOP)], ids=["own", "collector's"]
)
@pytest.mark.slow
def test_a_run_that_has_reached_its_total_does_nothing(collector, tmp_path):
    total = STOP if collector(None).total_frames > STOP else FRAMES
    first = trained(dqn(collector, ResumeHook(tmp_path), total_frames=total))
    before, rollouts = contents(tmp_path), []
    second = dqn(collector, ResumeHook(tmp_path), total_frames=total)
    second.register_op("batch_process", rollouts.append)
    assert outcome(trained(second)) == outcome(first)
    assert not rollouts and contents(tmp_path) == before != {}


@pytest.mark.filterwarnings("ignore:ResumeHook.*gives no way")
@pytest.mark.parametrize("name", STOCK_TRAINERS)
@pytest.mark.slow
def test_every_stock_trainer_stops_resumes_and_then_stays_finished(name, tmp_path):
    first, second, third = (add(STOCK_TRAINERS[name](), ResumeHook(tmp_path)) for _ in range(3))
    first.register_op("post_steps", lambda: first.collected_frames and first.request_stop())
    first.train()
    second.total_frames = third.total_frames = 2 * first.collected_frames
    starts = []
    second.register_op("batch_process", lambda _: starts.append(watch.weights(second)))
    second.train(), third.train()
    assert len(starts) == 1 and starts[0].equal(watch.weights(first))
    assert watch.weights(third).equal(watch.weights(second))


@pytest.mark.slow
def test_without_a_throttle_it_waits_for_rows_and_anneals_once(tmp_path):
    build = partial(dqn, stock(init_random_frames=3 * ROLLOUT), throttled=False)
    trained(build(ResumeHook(tmp_path, every=1, keep=9)), STOP)
    assert steps_saved(tmp_path) == [24, 32, 40, 48]  # TorchRL stores nothing of the warm-up
    second = build(ResumeHook(tmp_path), checkpoint=Checkpoint())
    assert "epsilon on resuming" not in str(explain(second))
    assert outcome(trained(second)) == outcome(trained(build()))
    assert second.greedy_module.eps.item() == pytest.approx(1 - 0.8 * FRAMES / 100, abs=1e-4)


@pytest.mark.slow
def test_ctrl_c_ends_the_rollout_and_saves(tmp_path):
    trainer, handler = dqn(None, ResumeHook(tmp_path)), signal.getsignal(signal.SIGINT)
    trainer.register_op("batch_process", lambda rollout: signal.raise_signal(signal.SIGINT))
    assert len(trained(trainer).replay_buffer) == ROLLOUT and steps_saved(tmp_path) == [ROLLOUT]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("file", ["manifest.json", "components/*replay_buffer/storage/action.*"])
@pytest.mark.slow
def test_a_damaged_save_is_set_aside_for_the_one_before(file, stopped, whole):
    next(stopped.glob(f"checkpoint-*{STOP}/{file}")).write_text("{")
    with pytest.warns(UserWarning, match=rf"0{STOP} is damaged.*goes on from checkpoint-0*24"):
        assert outcome(trained(dqn(None, ResumeHook(stopped)))) == whole
    assert steps_saved(stopped) == [24, FRAMES] and len([*stopped.glob("damaged-*")]) == 1


@pytest.mark.slow
def test_a_run_whose_saves_are_all_damaged_does_not_start_again(stopped):
    for file in stopped.glob("*/components/*/hooks.pt"):
        file.unlink()
    before = contents(stopped)
    with pytest.raises(ValueError, match=r"every save in .* is damaged"):
        trained(dqn(None, ResumeHook(stopped)))
    assert contents(stopped) == before


@pytest.mark.slow
def test_a_folder_has_one_live_run_at_a_time(tmp_path):
    first, second = (dqn(None, ResumeHook(tmp_path)) for _ in range(2))

    def start_the_second():
        with pytest.raises(ValueError, match="still training"):
            second.train()

    first.register_op("post_steps", start_the_second)
    trained(first, ROLLOUT)
    assert trained(dqn(None, ResumeHook(tmp_path)), 2 * ROLLOUT).collected_frames == 2 * ROLLOUT


def another_task(name, limit):
    return stock(partial(wrapped, partial(gym.make, name, limit)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.02}, "optimizer.lr=0.01, and now has optimizer.lr=0.02. Set that back"),
        ({"seed": 1}, "torch.manual_seed=0, and now has torch.manual_seed=1"),
        ({"gamma": 0.99}, "gamma=0.9, and now has TD0Estimator.gamma=0.99"),
        ({"replay_buffer": make_buffer(200)}, "max_size=100, and now has .*max_size=200"),
        ({"collector": another_task("CartPole-v1", 20)}, "max_episode_steps=13, and now"),
        ({"collector": another_task("Acrobot-v1", 13)}, "env=CartPole-v1.*env=Acrobot-v1"),
        ({"throttled": False}, "hooks=.*ThrottledOptimizerHook.*, and now has hooks="),
    ],
)
def test_another_setting_is_named_and_nothing_is_loaded(change, words, stopped):
    trainer, before = add(dqn(**change), ResumeHook(stopped)), contents(stopped)
    weights = watch.weights(trainer)
    with pytest.raises(ValueError, match=words):
        trainer.train()
    assert watch.weights(trainer).equal(weights) and contents(stopped) == before


@pytest.mark.slow
def test_a_rate_or_a_logger_that_the_run_did_not_have_is_named(stopped, tmp_path):
    faster = add(dqn(throttled=False), Throttle(train_freq=2), ResumeHook(stopped))
    with pytest.raises(ValueError, match=r"resumed: the run was saved with train_freq=8, and now"):
        faster.train()
    logging = dqn(None, ResumeHook(stopped), logger=CSVLogger("logs", tmp_path))
    with pytest.raises(ValueError, match=r"saved without \['logger'\]. Leave that out"):
        logging.train()


@pytest.mark.slow
def test_a_save_that_the_user_has_loaded_takes_new_settings_and_its_episodes_go_on(stopped, whole):
    trainer = dqn(None, ResumeHook(stopped), CountFramesLog(1), throttled=False)
    trainer.load_from_file(stopped, strict="warn")
    (throttle := Throttle(train_freq=2)).register(trainer)
    trained(trainer, STOP + ROLLOUT)
    assert throttle.updates == STOP / 8 + ROLLOUT / 2
    stored = trainer.replay_buffer.storage[:]["observation"]
    assert stored.tolist() == whole["observation"][: STOP + ROLLOUT]


@pytest.mark.parametrize("layout", ["directory", "archive"])
@pytest.mark.slow
def test_it_takes_over_the_folder_of_a_rotation(layout, tmp_path):
    rotation = CheckpointRotation(tmp_path, keep_last=1)
    first = trained(dqn(checkpoint=Checkpoint(format=layout), checkpoint_rotation=rotation), STOP)
    second = dqn(None, ResumeHook(tmp_path), checkpoint=Checkpoint(format=layout))
    with pytest.warns(UserWarning, match="new episodes, because it was saved without ResumeHook"):
        trained(second, STOP + ROLLOUT)
    third = trained(dqn(None, ResumeHook(tmp_path)))
    assert (third.replay_buffer[:STOP] == first.replay_buffer[:]).all()
    assert len(third.replay_buffer) == FRAMES


def from_csv(folder):
    lines = (folder / "scalars/episode/return.csv").read_text().split()
    return [(int(line.split(",")[0]), float(line.split(",")[1])) for line in lines]


def from_tensorboard(folder):
    events = EventAccumulator(str(folder)).Reload().Scalars("episode/return")
    return [(event.step, event.value) for event in events]


@pytest.mark.parametrize(
    ("cls", "read", "every"),
    [
        (CSVLogger, from_csv, 4 * ROLLOUT),
        (TensorboardLogger, from_tensorboard, 4 * ROLLOUT),
        (CSVLogger, from_csv, FRAMES),
    ],
    ids=["CSV", "TensorBoard", "before any save"],
)
@pytest.mark.slow
def test_logs_lose_the_steps_that_were_abandoned(cls, read, every, tmp_path, whole):
    def live(crash):
        hook = ResumeHook(tmp_path / "run", every=every)
        trainer = dqn(None, hook, logger=cls("logs", str(tmp_path)))
        trainer.register_op("post_steps", lambda: 1 / (trainer.collected_frames - crash))
        try:
            trainer.train()
        finally:
            getattr(trainer.logger.experiment, "close", list)()

    with pytest.raises(ZeroDivisionError):
        live(6 * ROLLOUT)
    assert read(tmp_path / "logs")[-1][0] > 4 * ROLLOUT
    live(-1)
    assert read(tmp_path / "logs") == list(zip(whole["ends"], whole["returns"], strict=True))


@pytest.mark.slow
def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    trainer = dqn(None, ResumeHook(tmp_path, every=ROLLOUT, keep=1), throttled=False)
    weight = next(trainer.loss_module.parameters()).data
    trainer.register_op(
        "post_optim", lambda: trainer.collected_frames == 24 and weight.fill_(torch.inf)
    )
    with pytest.raises(RuntimeError, match="is not finite"):
        trainer.train()
    assert steps_saved(tmp_path) == [16]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"directory": None}, "directory must be"),
        ({"directory": ""}, "directory must be"),
        ({"directory": "s3://bucket/run"}, "Only local"),
        ({"every": 0}, "every must be"),
        ({"every": "often"}, "every must be"),
        ({"keep": 1.5}, "keep must be"),
        ({"replay": "yes"}, "replay must be"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ResumeHook(**{"directory": "runs"} | arguments)


def test_a_trainer_that_it_cannot_save_is_refused(tmp_path):
    with pytest.raises(ValueError, match="save_trainer_file, and ResumeHook saves in its place"):
        dqn(None, ResumeHook(tmp_path), save_trainer_file=tmp_path / "saved")
    with pytest.raises(ValueError, match="no run can be saved in"):
        dqn(None, ResumeHook(Path(__file__))).train()
    trainer = dqn(None, ResumeHook(tmp_path), throttled=False)
    trainer.async_collection = True
    assert "before any hook can load a save" in str(explain(trainer).findings[0])
