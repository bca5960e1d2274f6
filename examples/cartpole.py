"""Q-learning: a network learns to balance a pole on a cart by pushing it left or right.

A fall has reward -1, and Q(state, action) estimates the discounted return. Each update moves Q towards -1
after a fall, and otherwise towards the next state's value under the target network, a moving average of Q.
"""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt

from tinygrad_nn import (
    Adam,
    Dense,
    HuberLoss,
    Sequential,
    cosine_schedule,
    jit,
    manual_seed,
    no_grad,
    onehot,
    relu,
)

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, FORCE, TIME_STEP = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE, MAX_EPISODE_LENGTH = 2.4, math.radians(12), 500
DISCOUNT, BATCH_SIZE, TARGET_UPDATE_RATE = 0.99, 64, 0.01


def step_environment(state: Any, action: int) -> tuple[Any, bool]:
    """The next (position, velocity, angle, angular velocity), and whether that state is terminal."""
    _, velocity, angle, angular_velocity = state
    mass, sin, cos = CART_MASS + POLE_MASS, math.sin(angle), math.cos(angle)
    force_per_mass = (
        (FORCE if action else -FORCE) + POLE_MASS * HALF_LENGTH * angular_velocity**2 * sin
    ) / mass
    angular_acceleration = (GRAVITY * sin - cos * force_per_mass) / (
        HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass)
    )
    acceleration = force_per_mass - POLE_MASS * HALF_LENGTH * angular_acceleration * cos / mass
    state = state + TIME_STEP * np.array([velocity, acceleration, angular_velocity, angular_acceleration])
    return state, bool(abs(state[0]) > MAX_POSITION or abs(state[2]) > MAX_ANGLE)


def train_agent(steps: int, seed: int) -> tuple[list[int], str]:
    """The length of each episode, and the back end of the update."""
    manual_seed(seed)
    q = Sequential(Dense(4, 64, relu), Dense(64, 64, relu), Dense(64, 2))
    target_q, optimizer, loss = (
        copy.deepcopy(q),
        Adam(q.parameters(), lr=cosine_schedule(0.001, steps)),
        HuberLoss(),
    )

    @jit
    def select_greedy_action(state: Any) -> Any:
        return q.predict(state[None])[0].argmax()

    @jit
    def update_networks(states: Any, actions: Any, next_states: Any, terminated: Any) -> None:
        with no_grad():
            # Double Q-learning: `q` selects the action and `target_q` evaluates it, to reduce overestimation.
            next_value = (target_q(next_states) * onehot(q(next_states).argmax(axis=1), 2)).sum(axis=1)
            td_target = np.where(terminated, -1, DISCOUNT * next_value)
        optimizer.zero_grad()
        loss((q(states) * onehot(actions, 2)).sum(axis=1), td_target).backward()
        optimizer.step()
        for target_param, online_param in zip(target_q.parameters(), q.parameters(), strict=True):
            target_param.data += TARGET_UPDATE_RATE * (online_param.data - target_param.data)

    rng = np.random.default_rng(seed)
    replay_buffer = [np.zeros((steps, 4)), np.zeros(steps, int), np.zeros((steps, 4)), np.zeros(steps, bool)]
    lengths, length, state = [], 0, rng.uniform(-0.05, 0.05, 4)
    for step in range(steps):
        exploring = rng.random() < max(0.02, 1 - 10 * step / steps)
        action = int(rng.integers(2) if exploring else select_greedy_action(state))
        next_state, terminated = step_environment(state, action)
        for column, value in zip(replay_buffer, (state, action, next_state, terminated), strict=True):
            column[step] = value
        indices = rng.integers(step + 1, size=BATCH_SIZE)
        update_networks(*[column[indices] for column in replay_buffer])
        state, length = next_state, length + 1
        if terminated or length == MAX_EPISODE_LENGTH:
            lengths.append(length)
            length, state = 0, rng.uniform(-0.05, 0.05, 4)
    return lengths, update_networks.backend


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if args.steps < MAX_EPISODE_LENGTH:
        parser.error(f"--steps must be at least {MAX_EPISODE_LENGTH}")

    lengths, backend = train_agent(args.steps, args.seed)
    print(f"Back end: {backend}")
    first, last = np.mean(lengths[:10]), np.mean(lengths[-10:])
    print(
        f"Steps balanced, of {MAX_EPISODE_LENGTH}: {first:.0f} in the first ten episodes,",
        f"{last:.0f} in the last ten",
    )

    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    ax.plot(lengths)
    ax.set(xlabel="episode", ylabel="steps balanced", title="Q-learning on a cart-pole")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "cartpole.png")
    print(f"Saved {args.out / 'cartpole.png'}")


if __name__ == "__main__":
    main()
