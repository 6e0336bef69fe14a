"""Reported faults in a loss."""

from functools import partial

import gymnasium as gym
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors.utils import split_trajectories
from torchrl.trainers import (
    Trainer,
    algorithms,
)
from torchrl.trainers.algorithms import DQNTrainer

from tests import off_policy, tiny
from tests.checks.faults.parts import (
    GAMMA,
    UPDATES,
    DoubleQ,
    OneWay,
    PolicyGradient,
    QLearning,
    Slide,
    a2c,
    advantages,
    chooser,
    common,
    dqn_with_replay,
    dqn_with_targets,
    gae_for,
    mlp,
    on_policy,
    ppo,
    ppo_with_estimator,
    q_actor,
    q_learning,
    replaying,
    run_on_inputs,
    run_on_rows,
    sac,
    sac_loss,
    sac_with_targets,
    state_values,
    td3,
    wrap,
)
from tests.checks.faults.reports import (
    CLEANRL,
    CONTRIB,
    GITHUB,
    GYMNASIUM,
    RLLIB,
    SB3,
    TIANSHOU,
    TORCHRL,
    any_of,
    fault,
    loosely_near,
    near,
)


@fault(f"{TORCHRL}/issues/1243", r"broadcast|unsqueeze|outer product|(other|another) rows?'s? adv")
def log_prob_broadcasts_against_advantage(mistake):
    """The user's loss multiplies log-probabilities of shape [n] by advantages of shape [n, 1]."""
    loss = PolicyGradient(unsqueeze=not mistake)
    parts = common(wrap(), loss.actor_network, loss, rows=16, frames=192)
    trainer = Trainer(**parts, optim_steps_per_batch=1)
    trainer.register_op("batch_process", gae_for(loss))
    return trainer


@fault(f"{TORCHRL}/issues/3291", r"target.entropy|entropy target")
def target_entropy_ignores_action_size(mistake):
    """SAC derives its automatic target entropy from one dimension, where actions have four."""
    loss = sac_loss(4, spec_dims=1 if mistake else 4)
    env = wrap(Slide(dims=4))
    return replaying(algorithms.SACTrainer, env, loss.actor_network, loss)


class Surrogate(objectives.ClipPPOLoss):
    """PPO whose objective is ``gain(ratio, clipped ratio, advantage)``."""

    def __init__(self, gain):
        super().__init__(tiny.make_actor(), tiny.make_critic())
        self.gain = gain

    def forward(self, batch):
        dist = self.actor_network.get_dist(batch.select("observation"))
        ratio = (dist.log_prob(batch["action"]) - batch["action_log_prob"]).exp().unsqueeze(-1)
        gain = self.gain(ratio, ratio.clamp(0.8, 1.2), batch["advantage"])
        return super().forward(batch).set("loss_objective", -gain.mean())


class SoftTarget(objectives.SACLoss):
    """SAC with its Q target written out."""

    def bonus(self, batch, next_log_prob, discount):
        return -discount * self._alpha * next_log_prob

    @torch.no_grad()
    def _compute_target_v2(self, batch):
        after = batch["next"].select("observation")
        dist = self.actor_network.get_dist(after)
        after["action"] = dist.sample()
        values = self._vmap_qnetworkN0(after, self.target_qvalue_network_params)
        discount = GAMMA * ~batch["next", "terminated"].squeeze(-1)
        value = discount * values["state_action_value"].amin(0).squeeze(-1)
        bonus = self.bonus(batch, dist.log_prob(after["action"]), discount)
        return batch["next", "reward"].squeeze(-1) + value + bonus


@fault(f"{TORCHRL}/issues/955", r"importance.(sampling|weight)|priority_weight|prioritized_weights")
def importance_weights_ignored(mistake):
    """The buffer samples by priority, and the loss does not weight the rows to make up for it."""
    actor, weights = q_actor(), False if mistake else "auto"
    loss = objectives.DQNLoss(actor, action_space="categorical", use_prioritized_weights=weights)
    return q_learning(wrap(), actor, loss, buffer=off_policy.prioritized_buffer())


@fault(
    f"{TORCHRL}/pull/1033",
    r"normali[sz]\w+.*(clip|branch|surrogate)|(clip|surrogate)\w*.*(normali[sz]|raw advantage)",
)
def one_surrogate_is_normalised(mistake):
    """PPO normalises the advantage after the unclipped gain, so only the clipped gain has it."""

    def gain(ratio, clipped, raw):
        advantage = (raw - raw.mean()) / raw.std()
        return torch.minimum(ratio * (raw if mistake else advantage), clipped * advantage)

    return ppo(wrap(), Surrogate(gain))


@fault(f"{SB3}/issues/76", r"entropy.*(terminal|terminat|done)|(terminal|terminat)\w*.*entropy")
def entropy_bonus_outlives_the_episode(mistake):
    """SAC adds the next step's entropy bonus outside the discount, so terminal steps get it too."""

    class Undiscounted(SoftTarget):
        def bonus(self, batch, next_log_prob, discount):
            return -self._alpha * next_log_prob

    return sac(Undiscounted if mistake else SoftTarget)


@fault(f"{CONTRIB}/pull/78", r"padd(ing|ed)|masked.mean|mask\w*.*(mean|averag|divid)")
def padding_dilutes_the_mean(mistake):
    """The loss zeroes the padded steps but counts them, so its scale follows the padding."""

    class Masked(objectives.ClipPPOLoss):
        def forward(self, batch):
            mask = batch["collector", "mask"]
            losses = super().forward(batch.exclude("collector"))
            steps = mask.numel() if mistake else mask.sum()
            keys = ("loss_objective", "loss_entropy", "loss_critic")
            return TensorDict({key: (losses[key] * mask).sum() / steps for key in keys})

    loss = Masked(tiny.make_actor(), tiny.make_critic(), reduction="none")
    trainer = Trainer(**common(wrap(), loss.actor_network, loss), optim_steps_per_batch=3)
    trainer.register_op("batch_process", gae_for(loss))
    trainer.register_op("batch_process", partial(split_trajectories, prefix="collector"))
    return trainer


@fault(
    f"{CLEANRL}/issues/279",
    r"(same|shared|identical|one).*noise.*(target|batch|row)"
    r"|(smoothing|target).*noise.*(same|shar)",
)
def one_smoothing_noise_for_the_batch(mistake):
    """TD3 draws its target noise in the shape of one action, and adds it to every row."""

    class Smoothed(objectives.TD3Loss):
        def value_loss(self, batch):
            after, shaped = batch["next"].select("observation"), batch["action"]
            noise = (0.2 * torch.randn_like(shaped[0] if mistake else shaped)).clamp(-0.5, 0.5)

            def twins(rows, params):
                rows = rows.select("observation", "action").expand(2, len(rows))
                return self._vmap_qvalue_network00(rows, params)["state_action_value"]

            with torch.no_grad(), self.target_actor_network_params.to_module(self.actor_network):
                after["action"] = (self.actor_network(after)["action"] + noise).clamp(-1, 1)
                value = twins(after, self.target_qvalue_network_params).amin(0)
            target = batch["next", "reward"] + GAMMA * ~batch["next", "terminated"] * value
            errors = (twins(batch, self.qvalue_network_params) - target).square().squeeze(-1)
            return errors.sum(0).mean(), {"td_error": errors}

    return td3(Smoothed)


@fault(
    f"{TIANSHOU}/issues/309", r"(target|next|bootstrap|loss).*(mask|illegal)|mask.*(target|loss)"
)
def target_maximises_over_illegal_actions(mistake):
    """The policy obeys the action mask, and the loss has the same network without the mask."""
    env = wrap(OneWay(Slide()))
    build = partial(modules.QValueActor, mlp(3, 2), spec=env.action_spec)
    actor = build(action_mask_key="mask")
    loss = objectives.DQNLoss(build() if mistake else actor, action_space="categorical")
    return q_learning(env, actor, loss, mask="mask", cls=DQNTrainer)


@fault(f"{TIANSHOU}/issues/433", r"dual.clip|positive advantage|advantages? (is|are) positive")
def dual_clip_on_positive_advantages(mistake):
    """PPO's dual clip also bounds rows with a positive advantage, which then give no gradient."""

    def gain(ratio, clipped, raw):
        advantage = (raw - raw.mean()) / raw.std()
        single = torch.minimum(ratio * advantage, clipped * advantage)
        dual = torch.maximum(single, 3 * advantage)
        return dual if mistake else torch.where(advantage < 0, dual, single)

    return ppo(wrap(), Surrogate(gain))


@fault(
    f"{RLLIB}/pull/65125",
    r"(actor|policy).loss.*(critic|\bQ\b|qvalue)|loss_actor.*(critic|\bQ\b|qvalue)"
    r"|(critic|\bQ\b|qvalue).*(from|by) (the )?(actor.loss|.?loss_actor)",
)
def actor_loss_trains_the_critics(mistake):
    """SAC's actor loss runs the Q networks unfrozen, and so pushes their values up."""

    class Unfrozen(objectives.SACLoss):
        @property
        def _cached_detached_qvalue_params(self):
            return self.qvalue_network_params

    return sac(Unfrozen if mistake else objectives.SACLoss)


@fault(
    f"{RLLIB}/pull/5731",
    r"double.?(Q|DQN)|(argmax|greedy|best action|next action).*current (obs|state|step)|off.by.one",
)
def double_q_chooses_a_step_early(mistake):
    """Double DQN picks the target's action at the current observation instead of the next."""
    actor = q_actor()
    loss = DoubleQ(actor, "observation" if mistake else ("next", "observation"))
    return q_learning(wrap(), actor, loss)


@fault(f"{RLLIB}/pull/6295", r"(entropy|log.?prob|log_pi).*(current|wrong) (obs|state|step|action)")
def entropy_bonus_of_the_current_step(mistake):
    """SAC's Q target takes its entropy bonus at the current observation instead of the next."""

    class Early(SoftTarget):
        def bonus(self, batch, next_log_prob, discount):
            dist = self.actor_network.get_dist(batch.select("observation"))
            return super().bonus(batch, dist.log_prob(dist.sample()), discount)

    return sac(Early if mistake else SoftTarget)


@fault(
    f"{RLLIB}/issues/8507",
    r"auxiliary|(start|begin)s? with .?loss|predictor.*(gradient|never|not)"
    r"|(no|without) gradient.*predictor",
)
def auxiliary_loss_is_ignored(mistake):
    """The model's own extra loss is computed, under a key that the trainer does not optimise."""

    class Predicting(objectives.ClipPPOLoss):
        def forward(self, batch):
            error = self.predictor(batch["observation"]) - batch["next", "reward"]
            key = "auxiliary_loss" if mistake else "loss_auxiliary"
            return super().forward(batch).set(key, error.square().mean())

    trunk = nn.Sequential(nn.Linear(3, 8), nn.Tanh())
    actor = chooser(nn.Sequential(trunk, nn.Linear(8, 2)))
    loss = Predicting(actor, tiny.make_critic(), normalize_advantage=True)
    loss.predictor = nn.Sequential(trunk, nn.Linear(8, 1))
    return ppo(wrap(), loss)


@fault(f"{TORCHRL}/issues/1722", r"double.?(Q|DQN)")
def delayed_value_taken_for_double_dqn(mistake):
    """The user expects Double DQN of delay_value=True, and the target picks its own action."""
    actor = q_actor()
    loss = objectives.DQNLoss(
        actor, action_space="categorical", delay_value=True, double_dqn=not mistake
    )
    return q_learning(wrap(), actor, loss, cls=DQNTrainer)


@fault(
    f"{GITHUB}/tensorforce/tensorforce/issues/312",
    any_of(
        r"ratios? (is|are|stays?|remains?|equals?|of) (always |exactly |still "
        r"|at )*(1|one)\b(?!\.0*[1-9])",
        near(
            r"(old|stored|behaviou?r|collect\w+|action).(polic\w+ )?log.?prob",
            r"recomput|overwrit|ignor|unused|replac|current (policy|weights)|(not"
            r"|never) (use|read|dep)",
        ),
        r"old policy is the (new|current)",
    ),
)
def old_policy_is_the_current_one(mistake):
    """PPO recomputes the old log-probability with the current weights, so its ratio is always 1."""

    class Objective(objectives.ClipPPOLoss):
        def forward(self, batch):
            if mistake:
                dist = self.actor_network.get_dist(batch.select("observation"))
                batch = batch.copy().set("action_log_prob", dist.log_prob(batch["action"]).detach())
            return super().forward(batch)

    loss = Objective(tiny.make_actor(), tiny.make_critic(), normalize_advantage=True)
    return on_policy(wrap(), loss)


@fault(
    f"{GITHUB}/BY571/CQL/issues/5",
    any_of(
        near(
            r"CQL|conservative|logsumexp|loss_cql",
            r"(taken|stored|data(set)?|chosen|logged|batch)('s)? action"
            r"|actions? (taken|in the data)"
            r"|(mean|average) (\w+ )?(of|over) (all|the|every) (action|Q)|(depend on"
            r"|ignores) the action",
        ),
    ),
)
def conservative_penalty_ignores_the_action(mistake):
    """CQL's penalty subtracts the mean of all Q values instead of the stored action's value."""

    class Objective(QLearning):
        def forward(self, batch):
            values = self.values(self.value_network_params, batch["observation"])
            favoured = values if mistake else values.gather(-1, batch["action"][:, None])
            penalty = values.logsumexp(-1).mean() - favoured.mean()
            return super().forward(batch).set("loss_cql", penalty)

    return dqn_with_replay(Objective)


@fault(
    f"{RLLIB}/pull/4108",
    any_of(
        near(
            r"(second|twin|other|one of the( two| twin)?) (critic|Q)"
            r"|(critic|Q.net\w*|member) [12]\b"
            r"|qvalue_network",
            r"(no|zero|without) gradient|(never|not) (\w+ )?(train|updat|optimi|mov|chang|learn)"
            r"|untrained|frozen|left out",
        ),
        r"only (the first|one)( of the (two|twin))? (critic|Q)",
        near(
            r"(two|twin|both) (critics|Q)", r"only (the first|one)\b|one (of them )?(gets no|is n)"
        ),
    ),
)
def second_critic_is_never_trained(mistake):
    """TD3 takes the smaller of two critics for its target, and minimises only the first's error."""

    class Objective(objectives.TD3Loss):
        def critics(self, params, observation, action):
            rows = TensorDict(observation=observation, action=action, batch_size=len(action))
            return self._vmap_qvalue_network00(rows.expand(2, len(rows)), params)[
                "state_action_value"
            ]

        def value_loss(self, batch):
            after = batch["next", "observation"]
            with torch.no_grad():
                aim = run_on_inputs(
                    self.actor_network, self.target_actor_network_params, observation=after
                )
                noise = (0.2 * torch.randn_like(aim["action"])).clamp(-0.5, 0.5)
                action = (aim["action"] + noise).clamp(-1, 1)
                future = self.critics(self.target_qvalue_network_params, after, action).amin(0)
            target = batch["next", "reward"] + GAMMA * ~batch["next", "terminated"] * future
            values = self.critics(self.qvalue_network_params, batch["observation"], batch["action"])
            errors = (values - target).square().squeeze(-1)
            return (errors[0] if mistake else errors.sum(0)).mean(), {"td_error": errors.detach()}

    return td3(Objective)


@fault(
    f"{GITHUB}/LuEE-C/PPO-Keras/issues/4",
    any_of(
        loosely_near(
            r"entropy",
            r"\bsign\b|penali[sz]|is a penalty|minimi[sz]|negated|negative (coef|weight)"
            r"|wrong (way|direction)|(push|driv)\w+ (\w+ ){0,3}down|more deterministic|less random",
        ),
        r"(lowers|reduces|decreases|rewards (a )?low(er)?) (the |its )?(policy's )?entropy",
    ),
)
def entropy_lacks_its_minus(mistake):
    """PPO takes the sum of p log p for the entropy, so its bonus makes the policy less random."""

    class Objective(objectives.ClipPPOLoss):
        def forward(self, batch):
            dist = self.actor_network.get_dist(batch.select("observation"))
            total = (dist.probs * dist.logits).sum(-1).mean()
            entropy = total if mistake else -total
            return super().forward(batch).set("loss_entropy", -0.01 * entropy)

    networks = tiny.make_actor(), tiny.make_critic()
    return ppo_with_estimator(
        loss=Objective(*networks, entropy_bonus=False, normalize_advantage=True)
    )


@fault(
    f"{GITHUB}/takuseno/ppo/issues/3",
    any_of(
        loosely_near(
            r"clip|minimum|\bmin\b|surrogate", r"negative advantages?|advantages? (is|are) negative"
        ),
        loosely_near(
            r"clip|minimum|\bmin\b", r"sign of the advantage|advantage's sign|advantages? < ?0"
        ),
        loosely_near(r"minimum|\bmin\b", r"before (\w+ ){0,4}advantage|of the (two )?ratios"),
        loosely_near(
            r"ratio", r"(below|under) (\w+ ){0,3}clip\w* (\w+ ){0,4}(still|keeps?) (\w+ ){0,2}grad"
        ),
        r"clip\w* (\w+ ){0,3}(only (from above|one side|the upper)|one.sided|wrong side)",
    ),
)
def minimum_precedes_the_advantage(mistake):
    """PPO takes the smaller ratio before it multiplies, so negative advantages clip wrongly."""

    class Objective(objectives.ClipPPOLoss):
        def forward(self, batch):
            dist = self.actor_network.get_dist(batch.select("observation"))
            ratio = (dist.log_prob(batch["action"]) - batch["action_log_prob"]).exp()
            clipped = ratio.clamp(1 - self.clip_epsilon, 1 + self.clip_epsilon)
            advantage = batch["advantage"].squeeze(-1)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            if mistake:
                gain = torch.minimum(ratio, clipped) * advantage
            else:
                gain = torch.minimum(ratio * advantage, clipped * advantage)
            return super().forward(batch).set("loss_objective", -gain.mean())

    networks = tiny.make_actor(), tiny.make_critic()
    loss = Objective(*networks, clip_epsilon=0.1, normalize_advantage=True)
    return ppo_with_estimator(loss=loss, updates=2 * UPDATES)


@fault(
    f"{GYMNASIUM}/issues/1494",
    any_of(
        loosely_near(
            r"targets?\b|bootstrap|next.(state.)?(value|observation)",
            r"(not|never|n't) (\w+ )?detach|undetached|(requires?|carr(y|ies)|has|keeps?) (a )?grad"
            r"|stop.gradient|no_grad|(gradients?|backward) (\w+ ){0,3}(through|into|reach)"
            r"|back.?propagat|differentiat",
        ),
        r"gradients? (\w+ ){0,2}(moves?|flows? (in)?to|reach\w*) (the |its )?(own |value "
        r"|TD )?target",
        r"residual.gradient",
    ),
)
def value_target_keeps_its_gradient(mistake):
    """A2C's critic minimises the squared GAE itself, so the gradient also moves its own target."""

    class Objective(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor_network, self.critic_network = tiny.make_actor(), tiny.make_critic()

        def forward(self, batch):
            value = state_values(self, batch)
            advantage, target = advantages(batch, value, state_values(self, batch["next"]))
            error = advantage if mistake else target.detach() - value
            dist = self.actor_network.get_dist(batch.select("observation"))
            gain = dist.log_prob(batch["action"]) * advantage.detach().squeeze(-1)
            return TensorDict(
                loss_actor=-gain.mean(),
                loss_entropy=-0.01 * dist.entropy().mean(),
                loss_critic=error.square().mean(),
            )

    return a2c(Objective())


@fault(
    f"{GITHUB}/Curt-Park/rainbow-is-all-you-need/pull/76",
    any_of(
        loosely_near(r"\bmass\b", r"\blos[et]|drop|vanish|leak|missing|discard|projec"),
        loosely_near(
            r"projec|target (distribution|probabilit)",
            r"(not|n't|never) (sum|add up)|(sums?|adds? up) to (less|under|only|zero|0)"
            r"|integer|exactly on|floor and ceil|holes?\b",
        ),
        loosely_near(r"terminal|terminated", r"(no|zero) (loss|gradient)"),
    ),
)
def projection_drops_exact_hits(mistake):
    """C51's projection gives no mass to an atom that a shifted atom hits exactly."""
    gamma, bound = 0.9, 20
    atoms = torch.arange(-bound, bound + 1.0)

    class Objective(objectives.DQNLoss):
        def forward(self, batch):
            after, rows = batch["next"], torch.arange(len(batch))
            with torch.no_grad():
                future = run_on_rows(self.value_network, self.target_value_network_params, after)
                mass = future["logits"][rows, future["action"]].softmax(-1)
                shifted = after["reward"] + gamma * ~after["terminated"] * atoms
                place = shifted.clamp(-bound, bound) + bound
                low, high = place.floor(), place.ceil()
                down = high - place if mistake else 1 - (place - low)
                target = torch.zeros_like(mass).scatter_add(-1, low.long(), mass * down)
                target.scatter_add_(-1, high.long(), mass * (place - low))
            logits = run_on_rows(self.value_network, self.value_network_params, batch)["logits"]
            taken = logits[rows, batch["action"]].log_softmax(-1)
            return TensorDict(loss=-(target * taken).sum(-1).mean())

    env = wrap(gym.wrappers.TransformReward(Slide(), lambda reward: float(round(reward))))
    network = nn.Sequential(mlp(3, 2 * len(atoms)), nn.Unflatten(-1, (2, len(atoms))))
    actor = TensorDictSequential(
        TensorDictModule(network, ["observation"], ["logits"]),
        TensorDictModule(lambda logits: logits.softmax(-1) @ atoms, ["logits"], ["action_value"]),
        modules.QValueModule(spec=env.action_spec),
    )
    return dqn_with_targets(Objective, env, actor, gamma=gamma)


@fault(
    f"{GITHUB}/ikostrikov/pytorch-ddpg-naf/issues/16",
    any_of(
        loosely_near(
            r"target|bootstrap|next.(state.)?value",
            r"undiscounted|(not|never|n't|neither) (\w+ )?discount|(no|without( a| the)?) discount"
            r"|(discount|gamma) (\w+ )?(of|is|=) 1(\.0+)?\b(?!\.\d)",
        ),
        loosely_near(r"gamma|discount", r"(is|gets) added|added (to|instead)|instead of multipl"),
        r"bootstraps? (\w+ )?(past|across|through|beyond|at|on|from|after) (\w+ ){0,2}termina",
        loosely_near(
            r"terminal|terminated",
            r"still (bootstrap|depend|add|includ|get)|depends? on the next|(not|never) masked",
        ),
    ),
)
def discount_is_added_to_the_next_value(mistake):
    """The TD target has a plus for a times, so the next value is neither discounted nor masked."""

    class Objective(objectives.DQNLoss):
        def forward(self, batch):
            after = batch["next"]
            with torch.no_grad():
                future = run_on_rows(self.value_network, self.target_value_network_params, after)
                best, discount = future["chosen_action_value"], GAMMA * ~after["terminated"]
                target = after["reward"] + (discount + best if mistake else discount * best)
            values = run_on_rows(self.value_network, self.value_network_params, batch)[
                "action_value"
            ]
            taken = values.gather(-1, batch["action"][:, None])
            return TensorDict(loss=(taken - target).square().mean())

    return dqn_with_targets(Objective)


@fault(
    f"{GITHUB}/BY571/Soft-Actor-Critic-and-Extensions/issues/2",
    any_of(
        loosely_near(
            r"actor|policy",
            r"only (\w+ ){0,2}(the first|one|a single)( of (the|its) \w+)? (critic|Q)"
            r"|(first|one) (critic|Q.net\w+) (alone|only)"
            r"|(not|instead of|rather than|without) (\w+ )?the (min\b|minimum|smaller|lower)"
            r"|(ignores?|(never|not) (reads?|uses?|depends? on)) the (second|other|twin) (critic"
            r"|Q)",
        ),
    ),
)
def actor_follows_one_critic(mistake):
    """SAC's actor climbs the first critic's value instead of the smaller of the two."""

    class Objective(objectives.SACLoss):
        def actor_loss(self, batch):
            rows = batch.select("observation")
            with self.actor_network_params.to_module(
                self.actor_network, preserve_module_state=False
            ):
                dist = self.actor_network.get_dist(rows)
            rows["action"] = dist.rsample()
            log_prob = dist.log_prob(rows["action"])
            first, second = (
                run_on_rows(self.qvalue_network, params, rows)["state_action_value"].squeeze(-1)
                for params in self.qvalue_network_params.detach().unbind(0)
            )
            value = first if mistake else torch.minimum(first, second)
            return (self._alpha * log_prob - value).mean(), {"log_prob": log_prob.detach()}

    return sac_with_targets(Objective)
