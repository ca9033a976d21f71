"""Changing the physics of a MuJoCo model."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from robench.envs.stability import model_of
from robench.envs.stepper import Array
from robench.envs.wrappers import Env


class ScaledModel(gym.Wrapper[Any, Any, Any, Any]):
    """Multiplies the model's arrays that `factors` names. Whatever the task's reset writes into them is, too."""

    snapshot_attributes = ()

    def __init__(self, env: Env, factors: Callable[[Any], Mapping[str, float | Array]]) -> None:
        super().__init__(env)
        self._factors = factors
        self._plain: dict[str, Array] = {}
        self._scale()

    @property
    def _model(self) -> Any:
        return model_of(self.env)

    def _scale(self) -> None:
        import mujoco

        model = self._model
        for name, factor in self._factors(model).items():
            self._plain[name] = getattr(model, name).copy()
            getattr(model, name)[:] *= factor
        mujoco.mj_setConst(model, mujoco.MjData(model))

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        scaled = {name: getattr(self._model, name).copy() for name in self._plain}
        start = self.env.reset(**options)
        if not all(np.array_equal(getattr(self._model, name), scaled[name]) for name in scaled):
            for name, plain in self._plain.items():
                if (values := getattr(self._model, name)).shape == plain.shape:
                    np.copyto(values, plain, where=values == scaled[name])
            self._scale()
        return start
