"""`export`: convert a loomtrain or NxDT checkpoint into a Hugging Face folder."""

from pathlib import Path
from typing import get_args

from loomtrain.commands import checks
from loomtrain.commands.new_folder import draft_for, require_new
from loomtrain.config.run_settings import RunSettings
from loomtrain.config.schema.model import NxdtWriter
from loomtrain.errors import RunError, UserError
from loomtrain.resolve import targets
from loomtrain.resolve.load import load_checked
from loomtrain.resolve.locate import Kind, locate
from loomtrain.run.stored import find_checkpoint, prompt_form_missing_from
from loomtrain.specs.families.architecture import Architecture
from loomtrain.specs.families.family import Head
from loomtrain.utils import console
from loomtrain.utils.hub import read_json

DTYPES = ("float32", "bfloat16", "float16")
NXDT_WRITERS = get_args(NxdtWriter)


def export(
    source: str,
    out: Path,
    dtype: str | None,
    config: str | None,
    family: str | None,
    nxdt_written_by: str | None = None,
) -> Path:
    """Write the model in `source` to `out`, and return that folder.

    `config` describes an NxDT checkpoint's model. `family` is the target of a user's own family.
    """
    out = require_new(out)
    if family:  # never taken from the checkpoint, which may be a stranger's
        targets.register_family(targets.located(family, [Path.cwd()]))
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"dtype={dtype} cannot be exported. Use {', '.join(DTYPES)}.")
    if nxdt_written_by is not None and nxdt_written_by not in NXDT_WRITERS:
        raise UserError(f"nxdt_written_by must be one of {', '.join(NXDT_WRITERS)}.")
    if "://" not in source:
        source = str(Path(source).resolve())

    try:
        with draft_for(out) as draft:
            if locate(source) is Kind.NXDT:
                _export_nxdt(source, draft, dtype, config, nxdt_written_by)
                exported = source
            else:
                exported = _export_checkpoint(source, draft, dtype, config)
    except OSError as error:
        raise RunError(f"The export failed: {error}") from error
    console.say(f"Exported {exported} to {out}")
    return out


def _export_checkpoint(source: str, out: Path, dtype: str | None, config: str | None) -> str:
    """Export the checkpoint that `source` stands for, and return where that is."""
    from loomtrain.interop.base_model import open_checkpoint
    from loomtrain.interop.hf import export as hf

    folder = find_checkpoint(source, prefer_exported=True)
    checkpoint = open_checkpoint(folder)
    if config:
        console.say("--config has no effect, as this checkpoint describes its own model.")
    hf.export(checkpoint, out, dtype)
    hf.export_adapter(checkpoint, out / "adapter")

    prompt_form = prompt_form_missing_from(source)
    if prompt_form:
        _add_template(out, prompt_form, checkpoint.meta.settings)
    return str(checkpoint.folder)


def _add_template(out: Path, prompt_form: str, settings: RunSettings) -> None:
    from loomtrain.data.chat.exported_template import add_trained_template
    from loomtrain.data.chat.summary import PromptForm

    always_add_bos = settings.values["data.always_add_bos"]
    variables = settings.values["data.chat_template_kwargs"] or {}
    for folder in (out, out / "adapter"):
        if folder.is_dir():
            add_trained_template(folder, PromptForm(prompt_form), always_add_bos, variables)


def _export_nxdt(
    source: str, out: Path, dtype: str | None, config: str | None, written_by: str | None
) -> None:
    from loomtrain.interop.hf.tokenizer_files import for_serving
    from loomtrain.interop.hf.write import write_files
    from loomtrain.interop.nxdt.convert import convert
    from loomtrain.interop.nxdt.reader import NxdtFiles
    from loomtrain.run.spec_declared import spec_without_data

    description = Path(config) if config else Path(source, "config.json")
    if not description.is_file():
        raise UserError(
            f"{source} does not describe its model. "
            "Add --config with a config.json or the run's YAML."
        )
    if description.suffix == ".json":
        architecture = Architecture(read_json(description))
        tokenizer = None
        notices = [notice.text for notice in architecture.notices]
    else:
        spec = spec_without_data(load_checked(description, (), checks.of_settings))
        written_by = written_by or spec.config.model.nxdt_written_by
        architecture = spec.architecture
        tokenizer = spec.tokenizer
        notices = [notice.text for notice in spec.notices]

    files = NxdtFiles(Path(source))
    out.mkdir()
    written = convert(files, architecture, out, written_by, dtype or "float32")
    if tokenizer:
        tokenizer_files = {name: path.read_bytes() for name, path in tokenizer.files.items()}
        write_files(for_serving(tokenizer_files, written, Head.LM), out)

    for notice in (*notices, *files.notices()):
        console.say(notice)
    if written.kv_heads != architecture.kv_heads:
        console.say(
            "The copies of its key/value heads differ, "
            f"so all {written.kv_heads} are kept as heads."
        )
