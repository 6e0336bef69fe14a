"""Reported faults in returns and advantages."""

from functools import partial

import torch
from gymnasium.wrappers import NormalizeReward
from tensordict.nn import TensorDictModule
from torchrl import data, envs, modules, objectives
from torchrl.collectors.utils import split_trajectories
from torchrl.objectives.value import GAE, TD0Estimator

from tests import gyms, off_policy, tiny
from tests.checks.faults import batched
from tests.checks.faults.parts import (
    BATCH,
    GAMMA,
    LMBDA,
    ROWS,
    a2c,
    advantages,
    categorical,
    common,
    ddpg_with_replay,
    flatten,
    gae_for,
    plain,
    plain_ppo,
    ppo,
    ppo_with_estimator,
    run_on_inputs,
    state_values,
    wrap,
)
from tests.checks.faults.reports import (
    CLEANRL,
    GITHUB,
    RLLIB,
    SB3,
    TORCHRL,
    any_of,
    fault,
    loosely_near,
    near,
)
from torchrl_ext import EpochValueHook


@fault(
    f"{TORCHRL}/issues/1522",
    r"flatten|(across|between|other|another|next|different) (env|trajector)|time dimension",
)
def advantages_run_across_environments(mistake):
    """The user flattens the rollout before GAE, which runs from one environment into the next."""
    first = [flatten] if mistake else []
    return plain_ppo(tiny.Walk(4), lambda loss: [*first, gae_for(loss)])


@fault(
    f"{SB3}/issues/105",
    r"off.by.one|(done|terminat)\w*.*(shift|step (early|late))"
    r"|(across|past|beyond|over) (the |an |a )?(episode|end of|terminat)",
)
def done_flags_off_by_one(mistake):
    """The user's own GAE takes done flags for episode starts, and so reads them a step ahead."""

    @torch.no_grad()
    def estimate(critic, rollout):
        after, steps = rollout["next"], rollout.shape[-1]
        value, next_value = critic(rollout["observation"]), critic(after["observation"])
        advantage, running = torch.zeros_like(value), 0
        for step in reversed(range(steps)):
            flags = after[:, min(step + 1, steps - 1) if mistake else step]
            target = after["reward"][:, step] + GAMMA * next_value[:, step] * ~flags["terminated"]
            running = target - value[:, step] + GAMMA * LMBDA * ~flags["done"] * running
            advantage[:, step] = running
        return rollout.update({"advantage": advantage, "value_target": advantage + value})

    return plain_ppo(tiny.Walk(2), lambda loss: [partial(estimate, loss.critic_network.module)])


class UnequalPay(tiny.Walk):
    def _step(self, tensordict):
        out = super()._step(tensordict)
        out["agents", "reward"] = out["agents", "reward"] * torch.tensor([[100.0], [1.0]])
        return out


@fault(
    f"{TORCHRL}/pull/2677",
    r"exclude_dims|(normali|standardi)[sz]\w+.*\bagents?\b|\bagents?\b.*(normali|standardi)[sz]",
)
def advantages_normalised_across_agents(mistake):
    """PPO normalises two agents' advantages together, though one is paid 100 times as much."""
    seen, logits, action, value = (
        ("agents", name) for name in ("observation", "logits", "action", "state_value")
    )

    def per_agent(outputs, key):
        network = modules.MultiAgentMLP(
            3, outputs, 2, centralized=False, share_params=False, num_cells=[8]
        )
        return TensorDictModule(network, [seen], [key])

    loss = objectives.ClipPPOLoss(
        categorical(per_agent(2, logits), logits, action),
        per_agent(1, value),
        normalize_advantage=True,
        normalize_advantage_exclude_dims=() if mistake else (-2,),
    )
    keys = {"reward": ("agents", "reward"), "value": value}
    loss.set_keys(action=action, sample_log_prob=("agents", "action_log_prob"), **keys)
    gae = gae_for(loss)
    gae.set_keys(**keys)
    keys = {"action_key": action, "reward_key": keys["reward"]}
    return ppo(UnequalPay(2, agents=2), loss, gae=gae, keys=keys)


@fault(f"{CLEANRL}/issues/203", r"NormalizeReward|normali[sz].*(gamma|discount)|gamma.*normali[sz]")
def reward_normalizer_has_other_gamma(mistake):
    """The user changed the trainer's gamma, and left NormalizeReward with its default."""
    env = NormalizeReward(gyms.Drift(), **{} if mistake else {"gamma": batched.GAMMA})
    env = envs.GymWrapper(env, categorical_action_encoding=True)
    scale = envs.ObservationNorm(0.0, torch.tensor([1, 1, 1 / batched.FRAMES]), ["observation"])
    return off_policy.add(
        batched.ppo(env.append_transform(scale), batched.ppo_loss(actions=2)), EpochValueHook()
    )


@fault(f"{CLEANRL}/pull/408", r"truncat|time.?limit|bootstrap")
def no_bootstrap_at_time_limit(mistake):
    """The user had GAE stop bootstrapping at every done flag, truncations included."""
    trainer = batched.ppo(batched.timed())
    estimator = batched.gae(trainer.loss_module)
    if mistake:
        estimator.set_keys(terminated="done")
    return off_policy.add(trainer, EpochValueHook(estimator))


@fault(f"{RLLIB}/issues/4626", r"steps_to_next_obs|\bn.step|multi.?step|discount|gamma")
def full_discount_on_short_returns(mistake):
    """The user discounted every 3-step target by gamma cubed, also where it was cut short."""
    three_steps = data.MultiStep(batched.GAMMA, n_steps=3)

    def postproc(batch):
        batch = three_steps(batch)
        return batch.exclude("steps_to_next_obs") if mistake else batch

    return batched.throttled(
        batched.dqn(
            batched.timed(chance=0),
            gamma=batched.GAMMA**3 if mistake else batched.GAMMA,
            postproc=postproc,
        )
    )


@fault(
    f"{TORCHRL}/issues/2086",
    r"transpos|(advantage|return|value.target)s?\b.*(other|wrong|different) (row|step|env)"
    r"|(advantage|value.target).*(permut|misalign|scrambl|(not|n't) (match|follow|belong))",
)
def returns_reshaped_instead_of_transposed(mistake):
    """Returns are computed time first, and put back with reshape, which scrambles their rows."""

    def estimate(gae, rollout):
        by_time = gae(rollout.transpose(0, 1).contiguous(), time_dim=0)
        for key in ("advantage", "value_target"):
            column = by_time[key].contiguous()
            rollout[key] = column.view(*rollout.shape, 1) if mistake else column.transpose(0, 1)
        return rollout

    return plain_ppo(tiny.Walk(3), lambda loss: [partial(estimate, gae_for(loss))])


@fault(f"{RLLIB}/pull/63900", r"padd(ing|ed)|advantages?\b.*\bmean\b|\bmean\b.*advantage")
def filler_rows_enter_the_normalisation(mistake):
    """Advantages are standardised over filler rows too, which are dropped before the loss."""
    loss = tiny.ppo_loss()
    gae = GAE(gamma=GAMMA, lmbda=LMBDA, value_network=loss.critic_network, average_gae=True)

    def estimate(rollout):
        if not mistake:
            return gae(rollout)
        padded = split_trajectories(rollout, prefix="collector")
        real = padded["collector", "mask"]
        padded["next", "done"][..., 0] |= ~real | ~real.roll(-1, -1)
        return gae(padded)[real]

    parts = common(wrap(), loss.actor_network, loss)
    return plain(parts, tiny.make_buffer(ROWS, BATCH), estimate, updates=4)


@fault(
    f"{CLEANRL}/pull/337",
    any_of(
        near(
            r"value.targets?|returns|critic's targets?",
            r"(equals?|same as|identical to|just|only|copy of) (to )?(the |its )?(critic's )?"
            r"(own |old |current |predicted )*(state.)?(value|prediction|estimate)"
            r"|(lacks?|without|omits?|misses|leaves? out|ignores?) the (advantage|reward)"
            r"|(not|never) (depend on|contain|include) (the )?(advantage|reward)"
            r"|(not|differs? from|n't) (the |equal )?(advantage (\+|plus)|(state.)?value (\+|plus))"
            r"|(stale|zero|blank) advantage",
        ),
        near(r"value.target|returns", r"advantages?\W* (are |is |were |as )?(all |still )?zero"),
    ),
)
def returns_use_blank_advantages(mistake):
    """The returns add the values to the advantages' zeroed storage, before GAE's result is in."""

    def ops(loss):
        gae = gae_for(loss)

        @torch.no_grad()
        def estimate(rollout):
            stored = torch.zeros_like(rollout["next", "reward"])
            advantage = gae(rollout)["advantage"]
            returns = (stored if mistake else advantage) + rollout["state_value"]
            return rollout.set("value_target", returns)

        return [estimate]

    return plain_ppo(wrap(), ops)


@fault(
    f"{GITHUB}/PacktPublishing/Tensorflow-2-Reinforcement-Learning-Cookbook/issues/34",
    any_of(
        r"rewards?\W* (is |are )?(missing|ignored|unused|left out|omitted|absent)",
        r"rewards?\W* (is |are |does |do )?(never|not) (\w+ )?(used|read|reach|enter|affect"
        r"|in the)",
        r"rewards?\W* ha(s|ve) no (effect|influence)",
        r"(ignores?|omits?|lacks?|leaves? out|without|independent of"
        r"|(not|never) (depends? on|reads?"
        r"|uses?|includes?|change with)) (the )?\W*(next\W+)?reward",
        near(r"target|loss", r"(has|with|adds|contains) no reward"),
    ),
)
def reward_is_missing_from_the_target(mistake):
    """DDPG's TD target is the discounted next value alone, with no reward added."""

    class Objective(objectives.DDPGLoss):
        def value(self, params, observation, action):
            out = run_on_inputs(self.value_network, params, observation=observation, action=action)
            return out["state_action_value"]

        def loss_value(self, batch, *args, **kwargs):
            after = batch["next", "observation"]
            with torch.no_grad():
                aim = run_on_inputs(
                    self.actor_network, self.target_actor_network_params, observation=after
                )
                future = self.value(self.target_value_network_params, after, aim["action"])
                future = GAMMA * ~batch["next", "terminated"] * future
            target = future if mistake else batch["next", "reward"] + future
            value = self.value(self.value_network_params, batch["observation"], batch["action"])
            return (value - target).square().mean(), {}

    return ddpg_with_replay(Objective)


@fault(
    f"{GITHUB}/PacktPublishing/Tensorflow-2-Reinforcement-Learning-Cookbook/issues/27",
    any_of(
        loosely_near(
            r"returns|value.targets?|advantages",
            r"revers|scrambl|permut|shuffled|out of order|(wrong|another|different) order|misalign"
            r"|(wrong|other|another) (row|step)",
        ),
        loosely_near(
            r"returns|value.targets?",
            r"(not|n't) (\w+ )?(follow|match|satisfy|fit|obey) (\w+ ){0,3}(reward|recursion"
            r"|Bellman)",
        ),
    ),
)
def returns_are_reversed_inside_the_loop(mistake):
    """The list of returns is reversed after every step instead of once, which scrambles it."""

    def estimator(loss):
        @torch.no_grad()
        def estimate(rollout):
            after, returns, start = rollout["next"], [], 0
            tail = state_values(loss, after) * ~after["terminated"]
            for end in range(len(rollout)):
                if end < len(rollout) - 1 and not after["done"][end]:
                    continue
                total, episode = tail[end], []
                for reward in after["reward"][start : end + 1].flip(0):
                    total = reward + GAMMA * total
                    episode.append(total)
                    if mistake:
                        episode.reverse()
                returns += episode if mistake else episode[::-1]
                start = end + 1
            rollout["value_target"] = torch.stack(returns)
            return rollout.set("advantage", rollout["value_target"] - state_values(loss, rollout))

        return estimate

    return ppo_with_estimator(estimator=estimator)


@fault(
    f"{GITHUB}/tensorflow/agents/issues/953",
    any_of(
        loosely_near(
            r"(last|final) (row|step|transition|value|observation)|end of (the|each|a) rollout"
            r"|rollout's (end|last)",
            r"bootstrap|next.(state.)?value|own (value|observation|state)"
            r"|(not|never|n't) (\w+ )?(depend on|use|read) (\w+ )?\W*next",
        ),
        r"(final|last) (next.)?(value|observation) (is )?(ignored|unused|dropped"
        r"|never (read|used))",
    ),
)
def final_value_is_one_step_early(mistake):
    """GAE bootstraps the rollout's last row from that row's own value instead of the next."""

    def estimator(loss):
        @torch.no_grad()
        def estimate(rollout):
            value, next_value = state_values(loss, rollout), state_values(loss, rollout["next"])
            if mistake:
                next_value[-1] = value[-1]
            rollout["advantage"], rollout["value_target"] = advantages(rollout, value, next_value)
            return rollout

        return estimate

    return ppo_with_estimator(estimator=estimator)


@fault(
    f"{GITHUB}/seungeunrho/minimalRL/issues/7",
    any_of(
        loosely_near(
            r"next\W+(observation|state|value)",
            r"(same|identical|constant|equal) (\w+ ){0,2}(every|all|each|across)|broadcast"
            r"|(every|all|each) (\w+ ){0,3}(the same|one|a single)\b|rollout's (last|final)"
            r"|(not|n't) (match |equal )?the (following|next) (row|step)'s"
            r"|differs? from the (following|next) (row|step|observation)"
            r"|(not|n't) the one (\w+ ){0,3}"
            r"(collect|return|stor)",
        ),
        loosely_near(
            r"(every|all|each) (rows?|steps?|targets?)", r"bootstraps? from (the (same|last)|one)\b"
        ),
    ),
)
def last_next_state_serves_every_row(mistake):
    """The actor-critic's batch takes the rollout's last next observation for all of its rows."""
    loss = objectives.A2CLoss(tiny.make_actor(), tiny.make_critic())

    def make_batch(rollout):
        reached = rollout["next", "observation"]
        chosen = reached[-1].expand_as(reached) if mistake else reached
        return rollout.copy().set(("next", "observation"), chosen.clone())

    return a2c(loss, make_batch, TD0Estimator(gamma=GAMMA, value_network=loss.critic_network))
