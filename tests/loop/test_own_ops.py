"""What a user's op sees at each stage, as "Write your own op" says."""

import pytest
from torchrl.trainers import ReplayBufferTrainer, TargetNetUpdaterHook

import torchrl_ext as ext
from tests import off_policy, tiny, watch
from tests.off_policy import add, make_trainer
from tests.oracles import close


def target_steps_last():
    trainer = off_policy.bare_trainer()
    ReplayBufferTrainer(trainer.buffer, flatten_tensordicts=True).register(trainer)
    trainer.register_op(
        "setup", lambda: TargetNetUpdaterHook(trainer.updater).register(trainer, "t")
    )
    return trainer


def no_target_op():
    trainer = off_policy.bare_trainer()
    trainer.target_net_updater = trainer.updater
    return add(trainer, ReplayBufferTrainer(trainer.buffer, flatten_tensordicts=True))


@pytest.mark.parametrize("registered_first", [False, True])
@pytest.mark.parametrize("kind", ["DQN", "TD3", "stepper", target_steps_last, no_target_op])
@pytest.mark.slow
def test_the_throttle_s_counts_at_each_stage(kind, registered_first):
    trainer = kind() if callable(kind) else make_trainer(kind)
    throttle, seen = ext.ThrottledOptimizerHook(train_freq=4), {}

    def counts():
        return throttle.transitions, len(trainer.buffer), throttle.updates

    readings = {
        **dict.fromkeys(["batch_process", "pre_steps_log", "post_optim", "post_steps"], counts),
        "pre_optim_steps": lambda: trainer.optim_steps_per_batch,
        "process_optim_batch": lambda: throttle.updates,
    }

    def read(stage):
        return lambda *batch: seen.setdefault(stage, []).append(readings[stage]())

    add(trainer, *[throttle] * (not registered_first))
    for stage in readings:
        trainer.register_op(stage, read(stage))
    add(trainer, *[throttle] * registered_first).train()
    assert seen == {
        "batch_process": [(0, 0, 0), (6, 6, 1), (12, 12, 3), (18, 18, 4)],
        "pre_steps_log": [(6, 6, 0), (12, 12, 1), (18, 18, 3), (24, 24, 4)],
        "pre_optim_steps": [1, 2, 1, 2],
        "process_optim_batch": [0, 1, 2, 3, 4, 5],
        "post_optim": [(t, t, n) for n, t in enumerate([6, 12, 12, 18, 24, 24], 1)],
        "post_steps": [(6, 6, 1), (12, 12, 3), (18, 18, 4), (24, 24, 6)],
    }


def test_an_op_cannot_overrule_the_throttle_s_number():
    trainer = make_trainer()
    trainer.register_op("pre_optim_steps", lambda: setattr(trainer, "optim_steps_per_batch", 9))
    assert off_policy.Run(add(trainer, ext.ThrottledOptimizerHook(train_freq=4))).updates == 6


def doubled(batch):
    return batch.set("advantage", 2 * batch["advantage"])


def doubled_in_place(batch):
    batch["advantage"].mul_(2)
    return batch


def ppo():
    loss = tiny.ppo_loss()
    return tiny.ppo_trainer(loss, gae=tiny.gae_for(loss))


@pytest.mark.parametrize("edit", [doubled, doubled_in_place])
def test_an_edit_after_storing_is_refused_unless_it_is_meant(edit, hook):
    trainer, meant = add(ppo(), hook()), add(ppo(), hook(ignore="edit after storing"))
    trainer.register_op("pre_epoch", edit)
    meant.register_op("pre_epoch", edit)
    assert f"after storing {edit.__name__} at 'pre_epoch'" in " ".join(
        str(ext.explain(trainer)).split()
    )
    with pytest.raises(ValueError, match="changes 'advantage' after it is stored"):
        trainer.train()
    assert not trainer.optimizer.state
    [epoch, *_] = watch.train(meant)
    close(epoch.seen["advantage"], epoch.gae())


@pytest.mark.parametrize(
    "make",
    [
        lambda: add(ppo(), ext.EpochValueHook()),
        lambda: add(make_trainer(), ext.ThrottledOptimizerHook(train_freq=4)),
        lambda: add(make_trainer(), ext.TargetSyncHook(2, "updates")),
    ],
)
def test_a_late_op_may_add_an_entry_but_change_none(make):
    def clip_rewards(rows):
        return rows.set(("next", "reward"), rows["next", "reward"].sign())

    adding, clipping = make(), make()
    adding.register_op("pre_epoch", lambda rows: rows.set("note", rows["next", "reward"].sign()))
    adding.train()
    clipping.register_op("pre_epoch", clip_rewards)
    with pytest.raises(ValueError, match=r"clip_rewards .* changes \('next', 'reward'\)"):
        clipping.train()
    assert adding.optimizer.state and not clipping.optimizer.state


def test_the_advantage_at_each_stage_and_an_edit_of_each_minibatch(hook):
    trainer, shapes = add(ppo(), hook()), {}

    def look(stage, batch):
        shapes.setdefault(stage, (tuple(batch.batch_size), "advantage" in batch))
        return batch

    for stage in ("batch_process", "pre_epoch", "process_optim_batch"):
        trainer.register_op(stage, lambda batch, stage=stage: look(stage, batch))
    trainer.register_op("process_optim_batch", doubled)
    [epoch, *_] = watch.train(trainer)
    close(epoch.seen["advantage"], 2 * epoch.gae())
    assert list(shapes.values()) == [
        ((tiny.ENVS, tiny.STEPS), False),
        ((tiny.ROWS,), True),
        ((tiny.MINIBATCH,), True),
    ]
