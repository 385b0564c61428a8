"""Making a `RunSpec`: from the config to the data, and from the data to the model.

This downloads and tokenizes, so it is done before the ranks connect. Afterwards, a collective
would time out.
"""

from dataclasses import replace

from loomtrain import models
from loomtrain.config import Config
from loomtrain.engine.spec import RunSpec
from loomtrain.interop.hf.generation import generation_config
from loomtrain.resolve.architecture import ModelNeeds, generates_text
from loomtrain.resolve.commits import with_all_commits
from loomtrain.resolve.effects import unused_data_notices
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.run.history import history_of, require_honest_split
from loomtrain.run.spec_lora import choose_lora
from loomtrain.run.spec_model import ConfiguredModel
from loomtrain.run.spec_task import create_objective, create_reader, is_users_task
from loomtrain.run.spec_tokenizer import tokenizer_notices
from loomtrain.run.spec_weights import InitialWeights, find_initial_weights, match_weights
from loomtrain.run.stored import classes_of
from loomtrain.tasks.custom.check import check_objective
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading.prepare import prepare_data, prepare_to_save
from loomtrain.tasks.reading.reader import Reader


def make_run_spec(config: Config, with_weights: bool = True) -> RunSpec:
    """Read the config's data and open its weights. `preview` needs only the first."""
    configured = ConfiguredModel.load(with_all_commits(config))
    if not with_weights:
        reader = configured.create_reader()
        return assemble_spec(configured, reader, prepare_data(reader))

    reader, data = _read_data(configured)
    if data.validation:
        require_honest_split(config, data.choices.held_out, data.trained_keys)
    rows = data.train or data.validation
    if rows and is_users_task(config):
        check_objective(create_objective(reader, configured.resolve(data.needs), data), rows)
    weights = find_initial_weights(configured.config, configured.architecture)
    return with_adapter(assemble_spec(configured, reader, data, weights), configured)


def _read_data(configured: ConfiguredModel) -> tuple[Reader, PreparedData]:
    """Read the data for weights that have a history, and perhaps classes of their own."""
    config = configured.config
    history = history_of(config)
    classes = classes_of(config.scored) if config.scored and not config.data.train_dir else ()
    if not classes or classes == configured.architecture.labels:
        reader = configured.create_reader()
        return reader, prepare_data(reader, history)

    # The training data is not there to tell the classes, and the base model's head has others.
    architecture = configured.resolve(ModelNeeds(labels=classes))
    reader = create_reader(config, architecture, configured.tokenizer)
    data = prepare_data(reader, history)
    return reader, replace(data, needs=replace(data.needs, keeps_head=False))


def make_spec_to_save(config: Config) -> RunSpec:
    """Read the whole of the training data, for `loomtrain prepare` to write."""
    configured = ConfiguredModel.load(with_all_commits(config))
    reader = configured.create_reader()
    return assemble_spec(configured, reader, prepare_to_save(reader))


def assemble_spec(
    configured: ConfiguredModel,
    reader: Reader,
    data: PreparedData,
    weights: InitialWeights | None = None,
) -> RunSpec:
    """Fit the model to what `reader` has found, and to the weights if there are any."""
    config = configured.config
    task = task_spec_of(config)
    has_own_head = weights is not None and weights.has_own_head
    architecture = configured.resolve(data.needs, has_own_head)
    objective = create_objective(reader, architecture, data)

    notices = [*configured.notices(), *data.notices]
    notices += unused_data_notices(config, objective.used_keys() | data.used_keys)
    notices += configured.problem_type_notices(architecture)
    notices += tokenizer_notices(config, configured.tokenizer, architecture, data.lengths)

    pretrained = None
    if weights:
        model = models.create(architecture, task.head)
        pretrained, match_notices = match_weights(weights.source, model, data)
        notices += [*weights.notices, *match_notices]

    generation = {}
    if generates_text(config, architecture):
        generation = generation_config(configured.base_generation(), architecture, data.tokenizer)

    return RunSpec(
        config=config,
        task=task,
        architecture=architecture,
        data=data,
        objective=objective,
        pretrained=pretrained,
        position=weights.position if weights else None,
        generation=generation,
        notices=tuple(notices),
    )


def with_adapter(spec: RunSpec, configured: ConfiguredModel) -> RunSpec:
    """Add the LoRA adapter, if the config asks for one. It depends on all the rest."""
    lora, notices = choose_lora(configured, spec.architecture, spec.data.needs, spec.pretrained)
    return replace(spec, lora=lora, notices=(*spec.notices, *notices))
