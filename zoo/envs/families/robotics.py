"""Gymnasium-Robotics' mazes and its Adroit hand."""

from typing import Any

import gymnasium as gym

from zoo.envs.families.family import Family


class _ReportSuccess(gym.Wrapper):
    """The mazes and the Adroit hand call `success` what SB3 looks for as `is_success`."""

    added_by_zoo = True

    def step(self, action: Any) -> Any:
        *_, info = result = self.env.step(action)
        if "success" in info:
            info.setdefault("is_success", info["success"])
        return result


FAMILY = Family(r"gymnasium_robotics\.envs\.(maze|adroit_hand)\.", wrap=_ReportSuccess)
