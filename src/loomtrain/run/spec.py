"""Making a `RunSpec`: from the config to the data, and from the data to the model.

This downloads and tokenizes, so it is done before the ranks connect. Afterwards, a collective
would time out.
"""

from dataclasses import replace

from loomtrain import models
from loomtrain.config import Config
from loomtrain.engine.spec import RunSpec
from loomtrain.interop.hf.generation import generation_config
from loomtrain.resolve.architecture import generates_text
from loomtrain.resolve.commits import with_all_commits
from loomtrain.resolve.effects import unused_data_notices
from loomtrain.resolve.tasks import task_spec_of
from loomtrain.run.spec_lora import choose_lora
from loomtrain.run.spec_model import ConfiguredModel
from loomtrain.run.spec_task import create_objective, is_users_task
from loomtrain.run.spec_tokenizer import tokenizer_notices
from loomtrain.run.spec_weights import InitialWeights, find_initial_weights, match_weights
from loomtrain.tasks.custom.check import check_objective
from loomtrain.tasks.prepared import PreparedData
from loomtrain.tasks.reading.prepare import prepare_data, prepare_to_save
from loomtrain.tasks.reading.reader import Reader


def make_run_spec(config: Config, with_weights: bool = True) -> RunSpec:
    """Read the config's data and open its weights. `preview` needs only the first."""
    configured = ConfiguredModel.load(with_all_commits(config))
    reader = configured.create_reader()
    data = prepare_data(reader)
    if not with_weights:
        return assemble_spec(configured, reader, data)

    rows = data.train or data.validation
    if rows and is_users_task(config):
        check_objective(create_objective(reader, configured.resolve(data.needs), data), rows)
    weights = find_initial_weights(configured.config, configured.architecture)
    return with_adapter(assemble_spec(configured, reader, data, weights), configured)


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
