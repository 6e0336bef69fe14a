"""The behaviour of each private name that ``host`` relies on, so that an upgrade fails here.

Those that need Ray are in ``test_ray.py``.
"""

import copy
import inspect
import multiprocessing
import sys
from functools import partial

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torchrl import timeit
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.data import Bounded
from torchrl.envs import GymEnv, SerialEnv, Transform, TransformedEnv
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss, SACLoss
from torchrl.objectives.value import GAE, VTrace

from tests import off_policy, tiny
from tests.oracles import close
from torchrl_ext.host import environments
from torchrl_ext.host.attributes import unread_attributes
from torchrl_ext.host.buffers import (
    PassSampler,
    contents_of,
    does_nothing_more,
    held_back_rows,
    note_sampled,
    note_written,
    parts_of,
    swap_sampler,
    write_cursor,
    write_position,
)
from torchrl_ext.host.collectors import CollectorProgress, carrier_of, view_of
from torchrl_ext.host.modules import (
    ScoredActor,
    action_spec_of,
    give_estimator,
    has_global_hooks,
    has_gradient_hooks,
    is_compiled,
    members_of,
    module_hooks,
    undecorated,
)
from torchrl_ext.host.operators import (
    CONVERT,
    READ_SCALAR,
    READ_VERSION,
    AdamTensors,
    InferenceMode,
    Layouts,
    composite_kernel,
    default_device,
    fused_adam,
    out_variant,
    step_hooks,
    storage_beneath,
    written_arguments,
)
from torchrl_ext.host.processes import (
    is_held_here,
    next_seed,
    request_rollout,
    semaphore_of,
    weight_answers,
)
from torchrl_ext.host.steps import only_computes
from torchrl_ext.host.tensordicts import assemble, entries_of, leaves_of
from torchrl_ext.host.trainers import (
    OPTIMIZER_HOOK_METHODS,
    STAGES,
    STEPPER_METHODS,
    UPDATE_METHODS,
    insert_op,
    last_targets,
    log_values,
    ops_at,
    run_post_loss,
    update_with_ops,
)
from torchrl_ext.trace.recorder import recording


@pytest.mark.parametrize(("stage", "name"), STAGES.items())
def test_op_lists_hold_the_wrapped_op_and_its_kwargs(stage, name):
    trainer = tiny.plain_trainer()
    trainer.register_op(stage, print, end="")
    timed, kwargs = getattr(trainer, name)[-1]
    assert (timed.__wrapped__, kwargs) == (print, {"end": ""})


@pytest.mark.parametrize("log_timings", [False, True])
def test_an_inserted_op_is_timed_only_if_the_trainer_logs_its_timings(log_timings):
    trainer, calls = off_policy.make_trainer(frames=6, log_timings=log_timings), []

    def inserted():
        calls.append(1)

    timeit.erase()
    op = insert_op(trainer, "post_steps", 0, inserted)
    trainer.train()
    assert calls == [1] and ops_at(trainer, "post_steps")[0] == op
    assert bool(timeit.todict().get("hook/inserted")) == log_timings


def test_trainer_modules():
    trainer, module = tiny.plain_trainer(), object()
    trainer.register_module("mine", module)
    assert trainer._modules["mine"] is module


def test_loss_value_estimator_is_none_until_it_is_asked_for():
    loss = ClipPPOLoss(tiny.make_actor(), tiny.make_critic())
    assert loss._value_estimator is None
    assert loss.value_estimator is loss._value_estimator is not None


def test_ctx_factory_in_the_recurrent_mode_decorator():
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=None)
    assert undecorated(torch.no_grad()(set_recurrent_mode(True)(gae))) is gae
    other = set_recurrent_mode(False)(gae)
    assert undecorated(other) is other


@pytest.mark.slow
def test_orig_mod_of_a_compiled_module():
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=None)
    assert undecorated(torch.compile(gae, backend="eager")) is gae


def test_sampler_sample_list_len_storage_and_empty():
    buffer = tiny.make_buffer(4, batch_size=3)
    buffer.extend(tiny.random_rollout(4))
    sampler, left = buffer.sampler, []
    for _ in range(2):
        buffer.sample()
        left.append(len(sampler._sample_list))
    assert (left, sampler.len_storage) == ([1, 4], 4)
    sampler._empty()
    assert sampler._sample_list is None


def test_buffer_prefetch_queue_holds_futures():
    buffer = tiny.make_buffer(4, batch_size=1, prefetch=2)
    buffer.extend(tiny.random_rollout(4))
    buffer.sample()
    assert len(buffer._prefetch_queue.popleft().result()[0]) == 1


def test_vtrace_asks_its_actor_for_dist_sample():
    rollout = tiny.make_rollout([0], [0], reward=[8]).set("action_log_prob", torch.zeros(1))
    actor = ScoredActor(torch.tensor([0.25]).log())
    VTrace(gamma=0.5, actor_network=actor, value_network=tiny.identity_critic())(rollout)
    close(rollout["advantage"], [2])


def test_optim_count_and_td3_s_update_counter():
    trainer = off_policy.make_trainer("TD3", optim_steps_per_batch=2)
    trainer.train()
    assert trainer._optim_count == trainer.optimization_stepper._update_counter == 8


def test_greedy_last_frames_is_what_epsilon_was_annealed_for():
    trainer = off_policy.make_trainer(frames=6)
    trainer._greedy_last_frames += 2
    trainer.train()
    assert trainer._greedy_last_frames == 6
    close(trainer.greedy_module.eps, 1 - 4 / off_policy.ANNEALING)


def test_log_dict_holds_a_list_for_each_log():
    trainer = off_policy.make_trainer(frames=12)
    trainer.train()
    assert trainer._log_dict["optim_steps"] == [1, 2]


def test_updater_targets_holds_one_tree_for_each_network():
    trainer = off_policy.make_trainer("DDPG")
    bias = trainer.loss_module.target_value_network_params["module", "2", "bias"]
    assert [param.data_ptr() for param in last_targets(trainer.updater)] == [bias.data_ptr()]


def test_a_buffer_calls_its_sampler_s_set_sample_names_and_empty_and_hands_it_its_rng():
    calls, generator = [], torch.Generator()

    class Noting(PassSampler):
        def clear(self):
            calls.append("clear")

        def finish(self, sample):
            calls.append("finish")
            return sample

    buffer = tiny.make_buffer(4, batch_size=3, generator=generator)
    swap_sampler(buffer, Noting())
    buffer.extend(tiny.random_rollout(4))
    buffer.append_transform(lambda sample: calls.append("transform") or sample).sample()
    assert (buffer.sampler._remaining_batches, buffer.sampler._ran_out) == (1, False)
    buffer.empty()
    assert calls == ["finish", "transform", "clear"] and buffer.sampler._rng is generator


def test_storage_attached_entities_and_writer_write_count_and_cursor():
    buffer = tiny.make_buffer(4)
    for _ in range(2):
        buffer.extend(tiny.random_rollout(3))
    assert write_position(buffer.storage) == (6, 2)


def test_a_loss_reads_value_estimator_from_its_dict():
    loss = tiny.ppo_loss()
    loss.make_value_estimator()
    give_estimator(loss, print)
    assert loss.value_estimator is print


def test_a_multi_step_transform_sums_from_the_rows_that_it_holds_back():
    transform, rows = MultiStepTransform(2, 1), tiny.make_rollout([0, 1], [1, 2])
    assert held_back_rows(transform) is None and transform.inv(rows.clone()) is None
    held_back_rows(transform)["next", "done"][-1] = True
    assert transform.inv(rows)["steps_to_next_obs"].tolist() == [2, 1]


def test_log_values_reach_the_logger():
    trainer = off_policy.make_trainer(logger=off_policy.Logs(), log_interval=0)
    trainer.collected_frames = 1
    log_values(trainer, {"mine": 2.0})
    assert trainer.logger.values == {"mine": [2.0]}


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
def test_the_fused_kernels_make_adam_s_second_step(cls):
    weights = [torch.tensor([1.0, -2.0], requires_grad=True) for _ in range(2)]
    ours, theirs = (cls([param], lr=0.1, weight_decay=0.5, foreach=False) for param in weights)
    for optimizer, weight in zip((ours, theirs), weights, strict=True):
        weight.grad = torch.tensor([3.0, 0.5])
        optimizer.step()
        weight.grad = torch.tensor([-1.0, 2.0])
    theirs.step()
    state = [[ours.state[weights[0]][key]] for key in ("exp_avg", "exp_avg_sq", "step")]
    fused_adam(AdamTensors(weights[:1], [weights[0].grad], *state), ours.param_groups[0])
    close(weights[0].detach(), weights[1].detach(), 1e-6)
    assert ours.state[weights[0]]["step"] == 2


OTHER_LAYOUTS = {
    "shape": lambda: torch.ones(2, 1),
    "dimensions": lambda: torch.ones(2, 2, 1),
    "strides": lambda: torch.ones(2, 2).T,
    "dtype": lambda: torch.ones(2, 2).double(),
    "device": lambda: torch.ones(2, 2, device="meta"),
    "requires_grad": lambda: torch.ones(2, 2, requires_grad=True),
    "sparse": lambda: torch.ones(2, 2).to_sparse(),
}


@pytest.mark.parametrize("grad_enabled", [False, True])
@pytest.mark.parametrize("difference", OTHER_LAYOUTS)
def test_layouts_match_only_distinct_tensors_of_the_same_forms(difference, grad_enabled):
    first, second = torch.ones(2, 2), torch.zeros(2, 2)
    with torch.set_grad_enabled(grad_enabled):
        layouts = Layouts([first, second])
        assert layouts.match([second, first]) and Layouts().match([])
        assert not layouts.match([first]) and not layouts.match([first, first])
        assert not layouts.match([first, OTHER_LAYOUTS[difference]()])


def test_the_default_device_follows_both_ways_to_set_it(request):
    assert default_device().type == "cpu"
    with torch.device("meta"):
        assert default_device().type == "meta"
    request.addfinalizer(partial(torch.set_default_device, None))
    torch.set_default_device("meta")
    assert default_device().type == "meta"


def test_a_foreach_operator_on_the_cpu_is_recorded_as_its_loop():
    tensors = [torch.ones(4), torch.ones(2)]
    with recording() as record:
        torch.nn.utils.get_total_norm(tensors, foreach=True)
    assert [step.op for step in record.steps[:2]] == [torch.ops.aten.linalg_vector_norm.default] * 2


def test_next_seed_is_the_stock_collector_s():
    assert next_seed(3) == Collector(tiny.Walk(), frames_per_batch=4).set_seed(3)


def test_post_loss_hook_runs_that_stage():
    trainer, seen = tiny.plain_trainer(), []
    trainer.register_op("post_loss", seen.append)
    run_post_loss(trainer, "batch")
    assert seen == ["batch"]


def test_the_memory_and_the_parts_that_operators_see():
    x, seen = torch.ones(2, 3), []
    torch.vmap(lambda row: seen.append(storage_beneath(row)) or row)(x)
    assert seen[0] is x.untyped_storage() and storage_beneath(x.to_sparse()) is None
    assert READ_VERSION(x.add_(1)) == 1
    assert composite_kernel(torch.ops.aten.is_nonzero.default)(x[0, 0]) is True
    assert composite_kernel(torch.ops.aten.add.Tensor) is None


def test_schemas_tell_written_arguments_and_out_variants():
    aten, x = torch.ops.aten, torch.zeros(2)
    assert written_arguments(aten.add_.Tensor, (x, torch.ones(2)), {}) == [x]
    assert out_variant(aten.add.Tensor, ignoring=()) == (aten.add.out, ["out"])
    assert READ_SCALAR(x[0]) == 0 and CONVERT(x, dtype=torch.long).dtype == torch.long


def test_a_trainer_without_a_stepper_updates_through_three_stages():
    trainer, seen = off_policy.bare_trainer(), []
    trainer.register_op("post_loss", lambda batch: seen.append("post_loss"))
    trainer.register_op("process_loss", lambda batch, losses: seen.append("process") or losses)
    trainer.optimizer.register_step_post_hook(lambda *args: seen.append("step"))
    update_with_ops(trainer, trainer.collector.next().reshape(-1))
    assert seen == ["post_loss", "process", "step"]


@pytest.mark.parametrize("kind", ["plain", "stepper", "TD3"])
def test_an_update_calls_the_listed_methods(kind):
    trainer, called = off_policy.make_trainer(kind, frames=6), set()
    if stepper := trainer.optimization_stepper:
        parts = [(stepper, STEPPER_METHODS[type(stepper)])]
    else:
        [op] = ops_at(trainer, "optimizer")
        parts = [(trainer, UPDATE_METHODS), (op.function, OPTIMIZER_HOOK_METHODS)]
    sys.setprofile(lambda frame, *rest: called.add(frame.f_code))
    try:
        trainer.train()
    finally:
        sys.setprofile(None)
    assert {getattr(part, name).__code__ for part, names in parts for name in names} <= called


def test_hook_tables_of_modules_and_tensors():
    module = torch.nn.Linear(1, 1)
    assert not module_hooks(module) and not has_gradient_hooks(module.parameters())
    module.register_forward_hook(print)
    module.register_forward_pre_hook(abs)
    module.register_full_backward_hook(min)
    module.register_full_backward_pre_hook(max)
    assert module_hooks(module) == [print, abs, min, max]
    module.weight.register_hook(abs)
    module.bias.register_post_accumulate_grad_hook(print)
    assert has_gradient_hooks([module.weight]) and has_gradient_hooks([module.bias])
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert has_global_hooks()
    assert not has_global_hooks()


def test_hook_tables_of_optimizers():
    optimizer = torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
    assert not step_hooks(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert step_hooks(optimizer)
    optimizer.step()
    optimizer.register_step_pre_hook(abs)
    optimizer.register_step_post_hook(print)
    with register_optimizer_step_pre_hook(min), register_optimizer_step_post_hook(max):
        assert step_hooks(optimizer) == [abs, print, min, max]


@pytest.mark.slow
def test_a_module_s_members_and_the_marks_of_compilation():
    norm = torch.nn.BatchNorm1d(1)
    module = torch.nn.Sequential(norm)
    names = {name for part in (module, norm) for table in members_of(part) for name in table}
    assert names == {"0", *norm.state_dict()}
    assert not any(map(is_compiled, [module, close, torch.compiler.disable(close)]))
    norm.compile(backend="eager")
    compiled = [torch.compile(code, backend="eager") for code in (module, close)]
    assert all(map(is_compiled, [norm, *compiled]))


def test_tensordict_s_entries_and_new_unsafe():
    rollout = tiny.random_rollout(3)
    assert (assemble(leaves_of(rollout), [3]) == rollout).all()
    assert list(entries_of(tiny.ppo_loss().critic_network_params)) == ["module"]


def test_a_buffer_s_cursor_contents_and_counters():
    buffer = off_policy.make_buffer(4)
    buffer.extend(tiny.random_rollout(1))
    note_written(buffer, slice(1, 3))
    note_sampled(buffer, 5)
    assert (len(buffer), buffer.write_count, write_cursor(buffer)) == (3, 3, 3)
    assert buffer._counter_value(buffer._sampled_item_count_value) == 5
    assert len(contents_of(buffer.storage)) == 4 and does_nothing_more(buffer)
    assert parts_of(buffer) == (buffer.storage, buffer.writer, buffer.sampler)
    assert not does_nothing_more(off_policy.make_buffer(prefetch=1))
    assert not does_nothing_more(buffer.append_transform(Transform()))


@pytest.mark.parametrize("kind", [multiprocessing.Lock, multiprocessing.RLock])
def test_a_lock_knows_its_holder_and_its_semaphore(kind):
    lock, other = kind(), kind()
    with lock:
        assert is_held_here(lock) and not is_held_here(other)
    assert not is_held_here(lock)
    assert semaphore_of(lock) != semaphore_of(other)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme")
def test_a_worker_stores_a_rollout_on_request_and_answers_weight_copies_on_a_queue():
    buffer, actor = off_policy.make_buffer(), tiny.make_actor()
    actor.module[0].module.bias.data[1] = 1e4
    settings = {"frames_per_batch": 32, "replay_buffer": buffer}
    collector = MultiAsyncCollector([partial(tiny.Walk, 0)], actor, **settings)
    for random in (True, False):
        request_rollout(collector, 0, random)
        assert collector.queue_out.get(timeout=60)[0] == 0
    assert buffer[:]["action"].view(2, 32).all(1).tolist() == [False, True]
    [answers] = weight_answers(collector)
    answers.put("taken for the worker's")
    collector.update_policy_weights_()
    assert answers.get(timeout=60) == "updated"
    collector.shutdown()


def test_inference_mode_ends_with_its_block():
    with InferenceMode(True):
        assert torch.is_inference_mode_enabled()
    assert not torch.is_inference_mode_enabled()


def test_the_inside_of_an_environment():
    def make():
        return GymEnv("CartPole-v1")

    env = TransformedEnv(SerialEnv(2, make))
    env.set_seed(3)
    env.reset()
    *outer, core = environments.layers(env)
    assert type(core).__name__ == "CartPoleEnv" and len(environments.inside(outer[1])) == 2
    assert list(filter(None, map(environments.step_limit, outer))) == [500]
    assert environments.generator_of(core) == (core.np_random, 3)
    env.close()
    assert list(environments.layers(env)) == [env, outer[1]]


def test_a_serial_env_passes_its_steps_through_tensors_that_it_keeps():
    env = SerialEnv(2, partial(GymEnv, "CartPole-v1"))
    observation = env.reset()["observation"]
    assert environments.last_step(env)["observation"].equal(observation)
    assert environments.last_step(environments.inside(env)[0]) == {}


def test_a_collector_goes_on_from_another_s_carrier_and_trajectory_ids():
    first, second = (Collector(tiny.Walk(), frames_per_batch=48) for _ in range(2))
    first.next()
    CollectorProgress(second).go_on(copy.deepcopy(CollectorProgress(first).progress()))
    second.env.rng.set_state(first.env.rng.get_state())
    ours, theirs = second.next(), first.next()
    assert ours["observation"][:, 0].equal(theirs["observation"][:, 0])
    assert ours["collector", "traj_ids"].equal(theirs["collector", "traj_ids"])


def test_the_action_spec_of_a_sac_loss():
    spec, loss = Bounded(-1, 1, (4,)), off_policy.make_loss("SAC")[0]
    given = SACLoss(loss.actor_network, loss.qvalue_network, action_spec=spec)
    assert action_spec_of(given) is spec and given.target_entropy == -4


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


def test_no_transform_that_is_taken_to_compute_steps_or_masks_its_environment():
    suspicious, found = {"base_env", "step", "step_mdp", "update_mask", "time"}, set()
    for cls in (sub for sub in subclasses(Transform) if sub.__module__.startswith("torchrl.")):
        methods = [
            getattr(cls, name) for name in ("_step", "_call", "_inv_call", "_apply_transform")
        ]
        names = set().union(*(inspect.unwrap(method).__code__.co_names for method in methods))
        if names & suspicious or {"parent", "_step"} <= names:
            found.add(cls.__name__)
            assert not only_computes(object.__new__(cls)), cls
    assert {"ActionMask", "FrameSkipTransform", "Timer"} <= found


def test_a_recurrent_layer_looks_up_its_weights_on_each_call():
    layer, inputs = torch.nn.GRU(1, 1), torch.ones(1, 1)
    other = {name: torch.zeros_like(weight) for name, weight in layer.named_parameters()}
    before = layer(inputs)[0]
    assert torch.func.functional_call(layer, other, inputs)[0] == 0 != before
    assert layer(inputs)[0] == before and unread_attributes(layer) <= vars(layer).keys()


def test_a_view_of_a_collector_shares_its_counts_and_its_carrier():
    collector = Collector(tiny.Walk(3), tiny.make_actor(), frames_per_batch=6)
    view = view_of(collector, Collector)
    view.next()
    assert collector.state_dict()["frames"] == 6 and carrier_of(collector) is carrier_of(view)
