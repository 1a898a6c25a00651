"""`zoo.learn`, call after call: which round of its run a live model is in."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.base_class import BaseAlgorithm
from torch.nn.parameter import is_lazy

from zoo.agents.agent import Agent
from zoo.agents.describe import algorithm_of
from zoo.errors import ZooError
from zoo.fast.engine import on_training_device
from zoo.notes import recording
from zoo.run_folder.folder import read_status
from zoo.training.callback import OnPoint, RunCallback
from zoo.training.delivery import Delivery
from zoo.training.description import describe_live, weights_digest
from zoo.training.learn import learn_run, restore_finished
from zoo.training.options import Options, Request
from zoo.training.prepare.script import prepare_script
from zoo.training.session import Interruption, Session, interruption_of, set_interruption
from zoo.training.signals import lasting_output

# A model that has been trained stays an ordinary SB3 object, so it can't carry this itself.
_SESSIONS = WeakKeyDictionary[BaseAlgorithm, dict[Path | None, Session]]()
_LATEST: dict[Path, Session] = {}  # by their folders, since a script may delete its model and load it again


def learn_round(
    model: BaseAlgorithm,
    steps: int,
    request: Request,
    options: Options,
    arguments: dict[str, Any],
    force: bool,
    on_point: OnPoint | None = None,
) -> Path:
    """Train the model's next round, go on with it, or restore it if the folder has it finished."""
    if isinstance(model, Agent):
        raise ZooError("That is a loaded agent, which has no env. zoo.resume and zoo.finetune train its SOURCE on.")
    algorithm_of(model)
    if model.env is None:
        raise ZooError("This model has no env to train on. Pass env= when you build or load it, or call set_env.")
    if any(map(is_lazy, model.policy.parameters())):
        raise ZooError(
            "A lazy layer of this model has no weights yet, so a run could not be resumed into it. Give the layer its "
            "input size, or call it once in your extractor's __init__."
        )
    sessions, key = _SESSIONS.setdefault(model, {}), Path(options.folder).resolve() if options.folder else None
    session = sessions.get(key) or _inherited(model, key)
    if session is None or (force and not session.has_replaced):
        if session:
            session.delivery.abandon()
        session = Session(replaces=force, delivery=Delivery(force), first_weights=weights_digest(model))
    if key is None and session.folder:
        options = replace(options, folder=session.folder)
    started: list[RunCallback] = []
    try:
        with recording() as notes, ExitStack() as stack:
            notes += [text for text in session.notes if text not in notes]
            session.notes = notes
            stack.enter_context(on_training_device(model, options.engine or "auto"))  # before its state is read
            if options.push_to and not (session.folder or force):
                from zoo.training.home import bring_run  # which needs the Hub's client

                options = bring_run(model, options)
            run = prepare_script(stack, model, steps, request, options, arguments, session)
            if run.resumption and not run.resumption.goes_on:
                folder = restore_finished(run, request.is_check)
                session.folder, session.run_id = folder, run.id
            else:
                run = replace(run, stop=request.pause_at or run.stop)
                folder = Path(learn_run(run, on_point, started.append, session.delivery)["run"])
    except BaseException as error:
        if started and started[0].has_started:
            _interrupt(session, started[0], type(error).__name__ * isinstance(error, Exception))
        raise
    finally:
        if started:
            session.folder, session.run_id, session.has_trained = started[0].folder.path, started[0].run.id, True
        if session.folder:
            sessions[key] = sessions[session.folder.resolve()] = _LATEST[session.folder.resolve()] = session
    if interruption_of(model, session):
        set_interruption(model, None)
    session.next_round += 1
    session.last_weights = weights_digest(model)
    session.start_times |= {
        int(model.start_time),
        *(run.resumption.point["run"].get("start_times", ()) if run.resumption else ()),
    }
    if started or (session.is_at_newest and options.push_to not in (None, read_status(folder).get("pushed_to"))):
        with recording() as notes, lasting_output():
            notes += session.delivery.notes
            session.delivery.end_round(run, folder)
            session.delivery.notes = notes
    return folder


def _inherited(model: BaseAlgorithm, folder: Path | None) -> Session | None:
    """The session of the model that this one was loaded from, or that it has got its weights from."""
    session = _LATEST.get(folder) if folder else None
    if session is None or model.start_time in session.start_times:
        return session
    return session if weights_digest(model) == session.last_weights != session.first_weights else None


def _interrupt(session: Session, callback: RunCallback, error: str) -> None:
    run = callback.run
    assert run.live.objects is not None
    with suppress(EOFError, OSError, AssertionError):  # the envs' workers have died
        left = describe_live(run.model)[1]
        run.live.objects.mark_interruption()
        set_interruption(run.model, Interruption(session, run, left, callback.log_state(), callback.is_at_point, error))
