"""PPO on CartPole, in one script as CleanRL writes it: rollouts, then epochs of minibatches."""

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from benchmarks.training_faults.workload import Fault, Script, Workload

ENVS, HORIZON, UPDATES, EPOCHS, MINIBATCH = 4, 32, 4, 4, 32
RATE, GAMMA, LAMBDA, CLIP = 2.5e-4, 0.99, 0.95, 0.2


def mlp(outputs: int, last_gain: float, gain: float) -> nn.Sequential:
    layers = [nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, scale in zip(layers, (gain, gain, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)  # fault: zero-init
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, fault: str | None) -> None:
        super().__init__()
        self.fault = fault
        self.critic = mlp(1, 1.0, 2**0.5)
        self.actor = mlp(2, 0.0, 0.0) if fault == "zero-init" else mlp(2, 0.01, 2**0.5)

    def act(self, x: torch.Tensor, action: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        logits = self.actor(x)  # fault: zero-init
        if self.fault == "softmax":
            logits = logits.softmax(-1)  # fault: softmax
        policy = Categorical(logits=logits)  # fault: softmax
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(x)


class Rollouts:
    def __init__(self, agent: Agent, fault: str | None) -> None:
        self.agent, self.fault = agent, fault
        self.envs = gymnasium.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
        self.state = torch.tensor(self.envs.reset(seed=0)[0])

    def collect(self) -> list[torch.Tensor]:
        """States, actions, their log-probabilities, advantages and returns, each flat."""
        states = torch.zeros(HORIZON, ENVS, 4)
        actions, log_probs, rewards, ended, values = (torch.zeros(HORIZON, ENVS) for _ in range(5))
        for t in range(HORIZON):
            states[t] = self.state
            with torch.set_grad_enabled(self.fault == "rollout-with-grad"):
                action, log_prob, _, value = self.agent.act(self.state)  # fault: rollout-with-grad
            actions[t], log_probs[t] = action, log_prob  # fault: rollout-with-grad
            values[t] = value.flatten()
            state, reward, terminated, truncated, _ = self.envs.step(action.numpy())
            rewards[t], ended[t] = torch.tensor(reward), torch.tensor(terminated | truncated)
            self.state = torch.tensor(state)
        with torch.no_grad():
            advantages, running = torch.zeros_like(rewards), 0.0
            following = self.agent.critic(self.state).flatten()
            for t in reversed(range(HORIZON)):
                discount = GAMMA * (1 - ended[t])
                delta = rewards[t] + discount * following - values[t]
                advantages[t] = running = delta + discount * LAMBDA * running
                following = values[t]
            returns = advantages + values
        return [x.flatten(0, 1) for x in (states, actions.long(), log_probs, advantages, returns)]


def ppo_loss(agent: Agent, batch: list[torch.Tensor], fault: str | None) -> torch.Tensor:
    states, actions, old_log_probs, advantages, returns = batch  # fault: rollout-with-grad
    _, log_probs, entropy, values = agent.act(states, actions)
    if fault == "wrong-side-detached":
        log_probs = log_probs.detach()  # fault: wrong-side-detached
    ratio = (log_probs - old_log_probs).exp()  # fault: rollout-with-grad
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
    if fault != "values-not-flat":
        values = values.view(-1)
    value_loss = 0.5 * ((values - returns) ** 2).mean()  # fault: values-not-flat
    if fault == "value-loss-item":
        value_loss = value_loss.item()  # fault: value-loss-item
    return policy_loss.mean() - 0.01 * entropy.mean() + 0.5 * value_loss  # fault: value-loss-item


def build(fault: str | None) -> Script:
    agent = Agent(fault)
    trained = agent.actor if fault == "actor-only" else agent
    optimizer = torch.optim.Adam(trained.parameters(), RATE, eps=1e-5)  # fault: actor-only
    rate = RATE
    if fault == "sgd-too-fast":
        rate = 2.0
        optimizer = torch.optim.SGD(agent.parameters(), rate)  # fault: sgd-too-fast
    losses = []

    def learn(batch: list[torch.Tensor]) -> None:
        loss = ppo_loss(agent, batch, fault)
        if fault != "no-zero-grad":
            optimizer.zero_grad()
        if fault == "clip-before-backward":
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)  # fault: clip-before-backward
        loss.backward()  # fault: no-zero-grad, rollout-with-grad
        if fault == "cleared-before-step":
            optimizer.zero_grad()  # fault: cleared-before-step
        if fault not in ("clip-before-backward", "sgd-too-fast"):
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()  # fault: no-zero-grad, sgd-too-fast
        losses.append(loss if fault == "losses-kept" else loss.item())  # fault: losses-kept

    def train() -> None:
        rollouts, order = Rollouts(agent, fault), np.arange(ENVS * HORIZON)
        for update in range(UPDATES):
            left = (UPDATES - update) / UPDATES
            if fault == "integer-annealing":
                left = (UPDATES - update) // UPDATES  # fault: integer-annealing
            optimizer.param_groups[0]["lr"] = left * rate  # fault: integer-annealing
            rollout = rollouts.collect()
            for _ in range(EPOCHS):
                np.random.shuffle(order)
                for start in range(0, len(order), MINIBATCH):
                    learn([x[order[start : start + MINIBATCH]] for x in rollout])

    return agent, train


WORKLOAD = Workload(
    build,
    (
        Fault("no-zero-grad", "gradients-not-cleared"),
        Fault("cleared-before-step", "gradients-discarded"),
        Fault("actor-only", "not-in-optimizer", "critic"),
        Fault("wrong-side-detached", "gradient-cut"),
        Fault("value-loss-item", "gradient-cut", "critic"),
        Fault("zero-init", "zero-gradient", "actor"),
        Fault("integer-annealing", "learning-rate-zero"),
        Fault("sgd-too-fast", "diverging"),
        Fault("clip-before-backward", "clipping-misplaced"),
        Fault("losses-kept", "graph-kept"),
        Fault("rollout-with-grad", "graph-reused"),
        Fault("values-not-flat", "outer-broadcast"),
        Fault("softmax", "probabilities-as-logits"),
    ),
)
