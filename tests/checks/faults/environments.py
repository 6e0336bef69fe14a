"""Reported faults in an environment, its wrappers or its adapter."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torchrl import envs, objectives
from torchrl.trainers import (
    Trainer,
    algorithms,
)
from torchrl.trainers.algorithms import DQNTrainer, SACTrainer

from tests import tiny
from tests.checks.faults import batched
from tests.checks.faults.parts import (
    Slide,
    dqn,
    gae_for,
    plain_ppo,
    ppo,
    ppo_with_estimator,
    replaying,
    sac_loss,
    vector_ppo,
    wrap,
)
from tests.checks.faults.reports import (
    BENCHMARL,
    CLEANRL,
    GITHUB,
    GYMNASIUM,
    SB2,
    SB3,
    TIANSHOU,
    TORCHRL,
    any_of,
    fault,
    loosely_near,
    near,
)


class OneDoneFlag(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


@fault(f"{SB3}/issues/651", r"time.?(limit|out)|truncat\w+.*terminat|terminat\w+.*truncat")
def time_limit_is_terminal(mistake):
    """The environment reports its time limit as a termination, so PPO does not bootstrap there."""
    return ppo(wrap(OneDoneFlag(Slide()) if mistake else Slide()))


class ResetsItself(gym.Wrapper):
    """Starts the next episode within the last step, as a Stable-Baselines VecEnv does."""

    first = None

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.first is None else (self.first, {})

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.first = self.env.reset()[0] if terminated or truncated else None
        return (
            observation if self.first is None else self.first,
            reward,
            terminated,
            truncated,
            info,
        )


@fault(
    f"{SB2}/issues/769",
    r"auto.?reset|(final|terminal|reset).observation|first observation of the (next|new)"
    r"|next (episode|reset)'s (first )?obs",
)
def last_observation_is_the_next_reset(mistake):
    """The environment resets itself, so a truncated step bootstraps from the next episode."""
    env, loss = wrap(ResetsItself(Slide(1)) if mistake else Slide(1)), sac_loss(1, 1)
    return replaying(algorithms.SACTrainer, env, loss.actor_network, loss)


@fault(
    f"{SB2}/issues/1120",
    r"\bseed|(identical|duplicate|same) (env|trajector|episode|start|reset|initial)"
    r"|environments.*(identical|copies|duplicate)",
)
def environments_share_a_seed(mistake):
    """The user gave every parallel environment the same seed, so all draw the same episodes."""
    seed = torch.randint(2**30, ()).item()

    def make(rank):
        env = Slide()
        env.reset(seed=seed if mistake else seed + rank)
        return wrap(env)

    return plain_ppo(envs.SerialEnv(3, [partial(make, rank) for rank in range(3)]))


@fault(f"{TIANSHOU}/issues/1281", r"in.place|alias|overwrit|obs.*(equal|same|identical).*obs")
def observation_overwritten_by_next(mistake):
    """The user's environment wrote the next observation into the memory of the current one."""
    return batched.dqn(batched.Slide(in_place=mistake))


class BlankStart(gym.Wrapper):
    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return np.zeros_like(observation), info


@fault(
    f"{TORCHRL}/issues/937",
    r"(first|initial|reset) observation.*(zero|blank|lost|ignored)|zero\w*.*(after|at) (a )?reset",
)
def first_observation_is_blank(mistake):
    """A reset's observation is lost, so the policy sees zeros at each episode's first step."""
    return ppo(wrap(BlankStart(Slide()) if mistake else Slide()))


class ResetsAll(envs.SerialEnv):
    def _reset(self, tensordict, **kwargs):
        return super()._reset(None, **kwargs)


@fault(
    f"{TORCHRL}/issues/570",
    r"\b_reset\b|partial reset|resets? (all|every|the other)"
    r"|(reset|restart)\w*.*(without|no|not) (being |a )?(done|flag)",
)
def one_done_resets_every_environment(mistake):
    """The batched environment ignores the reset mask, and restarts unfinished episodes too."""
    return plain_ppo((ResetsAll if mistake else envs.SerialEnv)(3, wrap))


@fault(
    f"{TORCHRL}/issues/2329",
    r"terminated.*(not|without|but).*done|done.*(overwrit|missing|lost|false|not set)"
    r"|(across|past|beyond) (the |an |a )?(episode|terminat)",
)
def truncation_overwrites_done(mistake):
    """Marking the rollout's end as truncated overwrites done, which loses the terminations."""

    def mark_end(rollout):
        after = rollout["next"]
        after["truncated"][:, -1] = True
        after["done"] = after["truncated"] | (False if mistake else after["done"])
        return rollout

    return ppo(tiny.Walk(2), postproc=mark_end)


class ResetsAtNextStep(gym.Wrapper):
    """Spends the step after an episode's end on the reset, as Gymnasium 1.0's vectors do."""

    last = None

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.last is None else (self.last, {})

    def step(self, action):
        if self.last is not None:
            self.last = None
            return self.env.reset()[0], 0.0, False, False, {}
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.last = observation if terminated or truncated else None
        return observation, reward, terminated, truncated, info


@fault(
    f"{CLEANRL}/issues/499",
    r"auto.?reset|(starts?|begins?) (from|at|with|where).*(final|terminal|last|ended)"
    r"|(not|never) (really )?reset|(step|transition)s? (across|over) (a |the )?reset",
)
def reset_step_is_stored(mistake):
    """The step that only resets the environment is stored, and joins two episodes."""
    return dqn(DQNTrainer, wrap(ResetsAtNextStep(Slide()) if mistake else Slide()))


class KeepsObservation(envs.GymWrapper):
    def step_and_maybe_reset(self, tensordict):
        stepped, following = super().step_and_maybe_reset(tensordict)
        if not stepped["next", "done"]:
            following["observation"] = stepped["observation"].clone()
        return stepped, following


@fault(
    f"{TIANSHOU}/issues/879",
    r"observation.*(never|not|n't) (chang|advanc|updat|carried|follow)|stale observation"
    r"|observation.*(not|differs? from).*(previous|last|preceding).*next",
)
def observation_never_advances(mistake):
    """The stepping code never moves the next observation up, so the policy sees only the first."""
    cls = KeepsObservation if mistake else envs.GymWrapper
    return dqn(Trainer, cls(Slide(), categorical_action_encoding=True))


@fault(
    f"{SB3}/issues/1151",
    r"(same|one|single|shared?) (env\w* )?(instance|object)|(same|share an?|share one) environment",
)
def one_environment_in_every_slot(mistake):
    """The vector's factory returns the same environment each time, so all slots step that one."""
    only = Slide()
    return vector_ppo([(lambda: only) if mistake else Slide] * 3, tiny.make_actor())


class SeedsEveryReset(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.number = torch.randint(2**30, ()).item()

    def reset(self, **kwargs):
        return self.env.reset(seed=self.number)


@fault(
    f"{GYMNASIUM}/issues/1468",
    r"\b(re.?)?seed|(same|identical) (first|initial|start|reset)|episodes?.*start.*(same|identic)",
)
def every_reset_has_the_same_seed(mistake):
    """The user passes the seed to every reset, so each episode has the same start and luck."""
    env, loss = wrap(SeedsEveryReset(Slide(1)) if mistake else Slide(1)), sac_loss(1, 1)
    return replaying(SACTrainer, env, loss.actor_network, loss)


class OnlyDone(tiny.Walk):
    def _step(self, tensordict):
        out = super()._step(tensordict)
        return out.set("terminated", torch.zeros_like(out["done"]))


@fault(
    f"{TORCHRL}/issues/2291",
    r"done.*(neither|without|not|never).*terminated|terminated.*(never|always false|missing)",
)
def terminated_is_never_set(mistake):
    """The environment reports its ends in done alone, so DQN bootstraps past terminal states."""
    return dqn(DQNTrainer, (OnlyDone if mistake else tiny.Walk)(2))


class Gathering(tiny.Walk):
    """Each agent pays 1 a step until it is at the goal, where it waits for the other."""

    def __init__(self, over):
        super().__init__(2, agents=2)
        self.over = over

    def _reset(self, tensordict):
        out = super()._reset(tensordict)
        out["agents", "observation"][..., 0].abs_().mul_(-0.3)
        return out

    def _step(self, tensordict):
        out, before = super()._step(tensordict), tensordict["agents", "observation"]
        waits = before[..., :1] > 0
        out["agents", "observation"] = torch.where(waits, before, out["agents", "observation"])
        out["agents", "reward"] = waits.float() - 1
        out["terminated"] = self.over(out["agents", "observation"][..., :1] > 0, -2)
        return out.set("done", out["terminated"] | out["truncated"])


@fault(f"{BENCHMARL}/issues/204", r"done_on_any|(any|one|first) agent.*(done|ends|terminat|finish)")
def first_arrival_ends_the_episode(mistake):
    """The episode terminates when any agent is done, though the task needs all of them to be."""
    group, reward, value = ("agents",), ("agents", "reward"), ("agents", "state_value")
    critic = tiny.make_critic(key=value, group=group)
    loss = objectives.ClipPPOLoss(tiny.make_actor(group), critic)
    action, gae = ("agents", "action"), gae_for(loss)
    loss.set_keys(action=action, sample_log_prob=("agents", "action_log_prob"))
    for part in (loss, gae):
        part.set_keys(reward=reward, value=value)
    keys = {"action_key": action, "reward_key": reward}
    return ppo(Gathering(torch.any if mistake else torch.all), loss, gae=gae, keys=keys)


@fault(
    f"{SB2}/issues/681",
    r"uint8|observations?\b.*(integer|whole number|dtype|round|quanti[sz]|wrap)",
)
def normalised_pixels_cast_back_to_bytes(mistake):
    """The space still says uint8 after normalisation, so the next wrapper casts back to it."""
    pixels = gym.spaces.Box(0, 255, (3,), np.uint8)
    see = gym.wrappers.TransformObservation
    env = see(Slide(), lambda place: (128 + 30 * place).clip(0, 255).astype(np.uint8), pixels)
    space = pixels if mistake else gym.spaces.Box(-5, 5, (3,))
    env = see(env, lambda image: (image.astype(np.float32) - 128) / 30, space)
    floats = gym.spaces.Box(-5, 255, (3,))
    env = see(env, lambda scaled: scaled.astype(space.dtype).astype(np.float32), floats)
    return dqn(DQNTrainer, wrap(env))


class PaysByLedger(Slide):
    """Moves each reward to a ledger and clears it, as a turn-based PettingZoo game may."""

    def step(self, action):
        observation, self.ledger, *rest = super().step(action)
        return observation, 0.0, *rest


@fault(f"{TIANSHOU}/issues/900", r"rewards?\b.*(zero|\b0\b|constant|the same)|no reward")
def adapter_reads_cleared_rewards(mistake):
    """The adapter reads the step's rewards, which the game has cleared, and not its ledger."""

    def make():
        game = PaysByLedger()
        return wrap(gym.wrappers.TransformReward(game, lambda r: r if mistake else game.ledger))

    return ppo(envs.SerialEnv(2, make))


@fault(
    f"{GITHUB}/Farama-Foundation/Arcade-Learning-Environment/issues/18",
    any_of(
        near(
            r"reward", r"frame.?skip|skip.?frame|skipped (frame|step)|action.repeat|repeated action"
        ),
        near(r"reward", r"(last|latest|final) (frame|repeat|sub.?step|inner step)"),
    ),
)
def skipped_frames_lose_their_rewards(mistake):
    """The environment repeats each action, and pays only the reward of the last repeat."""

    class Game(gym.Wrapper):
        def step(self, action):
            total = 0.0
            for _ in range(2):
                place, reward, terminated, truncated, info = self.env.step(action)
                total += reward
                if terminated or truncated:
                    break
            return place, reward if mistake else total, terminated, truncated, info

    return plain_ppo(wrap(Game(Slide())))


@fault(
    f"{GITHUB}/MartinThoma/banana-gym/issues/4",
    any_of(
        near(
            r"counter|step.count|clock|timer", r"(not|never|n't) (\w+ )?(reset|clear|zero|restart)"
        ),
        near(
            r"reset", r"(leaves|keeps|misses|forgets|survives)\b.{0,30}(counter|step.count|clock)"
        ),
        r"(counter|step.count|clock|state) (survives|outlives|carries over|persists|leaks)",
        r"reset\S* (does not|doesn't|fails to) (\w+ )?(reset|clear|restart|restore)",
        near(
            r"episodes?", r"(lasts?|ends?|done|truncated) (after |at |only )*(one|1|a single) step"
        ),
        r"(one|1|single).step episodes|episodes? (are|is) (only )?(one|1) step",
        r"every (step|transition) (ends|is (done|truncated))",
    ),
)
def reset_keeps_the_step_counter(mistake):
    """The environment's reset leaves its step counter, so later episodes end at once."""

    class Game(Slide):
        age = 0

        def reset(self, **kwargs):
            age, start = self.age, super().reset(**kwargs)
            self.age = age if mistake else 0
            return start

    return plain_ppo(wrap(Game()))


@fault(
    f"{GITHUB}/stanfordnmbl/osim-rl/issues/43",
    any_of(
        loosely_near(
            r"rewards?\b|\bpaid\b",
            r"cumulative|running (total|sum)|accumulates|(total|progress) (\w+ ){0,2}so far"
            r"|since the (reset|start|episode)|sum of (all |the )*(earlier|previous|past)"
            r"|(includes?|contains?|repeats?|adds to) the (previous|last|earlier)",
        ),
        loosely_near(
            r"(last|previous) (state|position|place)",
            r"(never|not) (updated|advanced|refreshed)|only (\w+ )?(at|in|by|on) (the )?reset",
        ),
    ),
)
def reward_is_the_total_so_far(mistake):
    """Only the reset records the last position, so each step is paid all progress so far."""

    class Race(Slide):
        def reset(self, **kwargs):
            place, info = super().reset(**kwargs)
            self.last = place[0]
            return place, info

        def step(self, action):
            place, _, *rest = super().step(action)
            progress = float(place[0] - self.last)
            if not mistake:
                self.last = place[0]
            return place, progress, *rest

    return ppo_with_estimator(Race())


@fault(
    f"{GYMNASIUM}/issues/821",
    any_of(
        loosely_near(
            r"rewards?\b",
            r"before (the |its )?(action|transition|move|physics|simulat|state (is|chang))"
            r"|(a|one|1) step (late|behind|old)|\blags?\b|delayed by"
            r"|(previous|old|pre.step) (state|observation|action)"
            r"|(not|never|n't) (depend on|change with|respond to|reflect) (the |its )?(own )?action"
            r"|(independent of|whatever|regardless of) the action",
        ),
    ),
)
def reward_precedes_the_move(mistake):
    """The environment scores its state before the action moves it, so rewards come a step late."""

    class Reach(Slide):
        def step(self, action):
            early = 2 - abs(float(self.place[0]))
            place, reward, *rest = super().step(action)
            return place, early if mistake else reward, *rest

    return ppo_with_estimator(Reach())


@fault(
    f"{GITHUB}/openai/baselines/issues/802",
    any_of(
        loosely_near(
            r"observations?\b|inputs?\b",
            r"not (\w+ )?(normali[sz]ed|standardi[sz]ed|cent(e)?red|scaled)|un(normali[sz]|scal)ed"
            r"|(far|away) from (zero|0|unit)|off.cent|(badly|poorly) scaled"
            r"|large (mean|scale|magni)"
            r"|mean (of|is) (about )?[1-9]\d|saturat",
        ),
        loosely_near(r"normali[sz]", r"parenthes|precedence|only the mean|mean ?/ ?std"),
    ),
)
def normaliser_divides_only_the_mean(mistake):
    """The normaliser lacks its parentheses, so observations keep their scale and their offset."""

    def sensor():
        return gym.wrappers.TransformObservation(Slide(), lambda place: 50 + 20 * place, None)

    probe = sensor()
    seen = np.stack([probe.reset()[0] for _ in range(200)])
    mean, std = seen.mean(0), seen.std(0)

    def normalise(reading):
        return reading - mean / std if mistake else (reading - mean) / std

    return ppo_with_estimator(gym.wrappers.TransformObservation(sensor(), normalise, None))
