"""Reading a model card, and running its code."""

import re
import sys


def card_of(hub, repo="me/ppo-CartPole-v1"):
    return hub.repos[repo].files["README.md"].decode()


def blocks(card, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", card, re.DOTALL | re.MULTILINE)


def run_without_zoo(script, monkeypatch):
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "zoo"]:
            patch.setitem(sys.modules, name, None)
        exec(script, names := {})
    return names
