"""One rank's part in `evaluate`. Nothing is written."""

from loomtrain.checkpoint.meta import TrainState
from loomtrain.engine.rank import RankRun
from loomtrain.errors import UserError
from loomtrain.launch.control import RankControl
from loomtrain.lightning.callbacks.progress import NO_TARGETS
from loomtrain.lightning.loop import validate_once
from loomtrain.run.announce import without_those_of_initial_weights
from loomtrain.run.evaluation import load_for_evaluation
from loomtrain.run.records import Record
from loomtrain.run.score_tables import score_tables
from loomtrain.run.validation_details import class_scores_of, confusion_of
from loomtrain.utils import console


def score_on_rank(run: RankRun, control: RankControl, checkpoint: str | None) -> Record:
    """Return the validation's metrics, or an empty dict if it was interrupted."""
    of_any_weights = without_those_of_initial_weights(run.spec.notices)
    for notice in (*run.config.notices, *of_any_weights):
        console.say(str(notice))
    train_state = TrainState(step=load_for_evaluation(run, checkpoint))
    outcome = validate_once(run, control, train_state)
    if outcome.interrupted:
        return {}
    if "val_loss" not in train_state.validation:
        raise UserError(f"There is {NO_TARGETS}")

    class_scores = class_scores_of(run.spec, outcome.details)
    tables = score_tables(class_scores, confusion_of(run.spec, outcome.details)).as_text()
    if tables:
        console.say(f"\n{tables}")
    return train_state.validation
