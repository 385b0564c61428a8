"""Each piece of advice that an error gives about checkpoints works, taken from the message itself.

A case starts from a copy of a run, provokes a refusal, does what the message says, and then sees
the command go on.
"""

import json
import re
import shlex
import shutil
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from helpers.faults import fault, flip_a_bit
from helpers.processes import command
from helpers.zoo import write_rows

from loomtrain.errors import INTERRUPTED, MISTAKE

DIR = "exp_manager.explicit_log_dir"
FROM = "exp_manager.resume_from_checkpoint"
KEEP = "exp_manager.checkpoint_callback_params"
NO_CHECKPOINTS = "exp_manager.create_checkpoint_callback=false"
LORA = "model_alignment_strategy.peft.lora_rank"
BEST = "exp_manager.export_model=best"
TRAIN = f"train my.yaml {DIR}=run"
BRANCH = f"train my.yaml {DIR}=branch {FROM}=run"
STOP = fault("SIGTERM", "forward", 2, rank=0)
HELD_OUT = "data.val_dir=null data.val_fraction=0.2"
OVERFIT = f"{BEST} trainer.val_check_interval=1 model.optim.lr=1 trainer.validate_first=true"

NEW_RUN = "New run in"
RESUMED = "Resuming after step"
SCORED = "validation at step"


# What a user does with a message. Each gets it and the refused command, and returns the next one.


def add(after):
    """Add the overrides that follow those words, up to the end of their sentence."""

    def follow(message, words):
        overrides = re.search(rf"{after}((?: [\w.]+=\S*[^\s.,])+)", message)[1]
        return [*words, *shlex.split(overrides.replace("UNSEEN_ROWS", "unseen.jsonl"))]

    return follow


def give(pattern, value):
    """Give a value of one's own to the key that the message names."""
    return lambda message, words: [*words, f"{re.search(pattern, message)[1]}={value}"]


def run_named_command(message, words):
    return shlex.split(re.search(r"loomtrain ((?:train|evaluate) .*)", message)[1])


def remove(pattern):
    def follow(message, words):
        Path(re.search(pattern, message)[1]).rename("set-aside")
        return words

    return follow


def copy_from_config(pattern, *keys):
    """Take those keys from the config.yaml of the checkpoint that the message names."""

    def follow(message, words):
        stored = yaml.safe_load(Path(re.search(pattern, message)[1], "config.yaml").read_text())
        overrides = []
        for key in keys:
            value = stored
            for name in key.split("."):
                value = value[name]
            overrides.append(f"{key}={json.dumps(value)}")
        return [*words, *overrides]

    return follow


def export_and_name_it(message, words):
    assert "`loomtrain export`" in message
    command("export", "run", "merged")
    key = re.search(r"name the result as (model\.pretrained)", message)[1]
    return [word for word in words if not word.startswith(FROM)] + [f"{key}=merged"]


def restore_settings(message, words):
    path, part, file = re.search(
        r"(\S+) cannot be read.*`(\w+)` in a checkpoint's (\S+)\.", message
    ).groups()
    state = json.loads(Path("run/checkpoints/step-2", file).read_text())
    Path(path).write_text(json.dumps(state[part]))
    return words


def put_base_back(message, words):
    assert "original weights back" in message
    shutil.copyfile("copy/model.safetensors", "base/model.safetensors")
    return words


def move_base_back(message, words):
    Path("copy").rename(re.search(r"base model (\S+),", message)[1])
    return words


def continue_for_longer(message, words):
    steps = int(re.search(r"longer than (\d+) steps", message)[1])
    return [*CONTINUE(message, words), f"trainer.max_steps={steps + 1}"]


def name_the_example(message, words):
    return [*words, f"{FROM}={message.partition('such as ')[2].strip()}"]


def leave_out_the_second(message, words):
    key = re.search(r"and (\S+) both say", message)[1]
    return [word for word in words if not word.startswith(key)]


START_ANEW = add("To start a new run, add")
CONTINUE = add("all the same, (?:.* and )?add")


# What has happened to the files since the run stopped.


def edit_data():
    lines = Path("train.jsonl").read_text().splitlines(keepends=True)
    Path("train.jsonl").write_text("".join(lines[1:]))


def edit_both_files():
    edit_data()
    shutil.copyfile("unseen.jsonl", "val.jsonl")


def rename_classes():
    for name in ("train", "val"):
        text = Path(f"{name}.jsonl").read_text()
        Path(f"other_{name}.jsonl").write_text(text.replace("calm", "tired"))


def replace_base():
    shutil.copytree("base", "copy")
    path = Path("base/model.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])


def move_base():
    Path("base").rename("copy")


def edit_base_config():
    path = Path("base/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"layer_norm_eps": 0.1}))


def damage_checkpoints():
    for path in Path("run/checkpoints").glob("step-*/rank-0.bin"):
        flip_a_bit(path)


def lose_model_and_best():
    shutil.rmtree("run/model")
    best = json.loads(Path("run/summary.json").read_text())["best_step"]
    flip_a_bit(Path(f"run/checkpoints/step-{best}/rank-0.bin"))


def write(path, text="mine"):
    def mishap():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)

    return mishap


def lose(*folders):
    def mishap():
        for folder in folders:
            shutil.rmtree(folder)

    return mishap


@dataclass(frozen=True)
class Case:
    run: str  # the overrides of the run that is there already
    refused: str  # the command
    says: str
    follow: Callable
    then: str  # what the next command says
    mishap: Callable = lambda: None


OTHER_CLASSES = "data.train_dir=other_train.jsonl data.val_dir=other_val.jsonl"
OWNER = write("shared/.owner.json", '{"run_dir": "/elsewhere"}')
SHARED = "exp_manager.checkpoint_dir=shared"
DECAYING = "model.optim.sched.name=CosineAnnealing"
LLAMA = "model=tiny_llama model.num_layers=1 model.vocab_size=67"
ADAPTED = f"{LORA}=2"
ITS_CONFIG = r"(\S+/step-\d+)"

CASES = {
    # Resuming.
    "other rate, go on": Case(
        STOP, f"{TRAIN} model.optim.lr=0.01", "something else", CONTINUE, RESUMED
    ),
    "other rate, anew": Case(
        STOP, f"{TRAIN} model.optim.lr=0.01", "something else", START_ANEW, NEW_RUN
    ),
    "other optimizer": Case(
        STOP, f"{TRAIN} model.optim.name=sgd", "something else", CONTINUE, RESUMED
    ),
    "other fraction": Case(
        f"{STOP} {HELD_OUT}",
        f"{TRAIN} {HELD_OUT} data.val_fraction=0.4",
        "something else",
        CONTINUE,
        RESUMED,
    ),
    "other shape": Case(
        STOP,
        f"{TRAIN} model.num_layers=2",
        "undo that change",
        copy_from_config(ITS_CONFIG, "model.num_layers"),
        RESUMED,
    ),
    "edited data": Case(STOP, TRAIN, "training data", CONTINUE, RESUMED, edit_data),
    "edited data, best": Case(
        f"{STOP} {OVERFIT}", f"{TRAIN} {OVERFIT}", "training data", CONTINUE, RESUMED, edit_data
    ),
    "both files edited": Case(STOP, TRAIN, "UNSEEN_ROWS", CONTINUE, RESUMED, edit_both_files),
    "edited config.json": Case(
        STOP, TRAIN, "The model has changed", CONTINUE, RESUMED, edit_base_config
    ),
    "replaced base": Case(STOP, TRAIN, "The base model", CONTINUE, RESUMED, replace_base),
    "replaced base of an adapter, put back": Case(
        f"{STOP} {ADAPTED}",
        f"{TRAIN} {ADAPTED}",
        "The base model",
        put_base_back,
        RESUMED,
        replace_base,
    ),
    "replaced base of an adapter, a copy": Case(
        f"{STOP} {ADAPTED}",
        f"{TRAIN} {ADAPTED}",
        "The base model",
        give(r"copy of them with (\S+)\.", "copy"),
        RESUMED,
        replace_base,
    ),
    "longer schedule": Case(
        f"{STOP} {DECAYING}",
        f"{TRAIN} {DECAYING} trainer.max_steps=6",
        "changes the schedule",
        CONTINUE,
        RESUMED,
    ),
    "shorter run": Case(
        "", f"{TRAIN} trainer.max_steps=2", "longer than 4 steps", continue_for_longer, RESUMED
    ),
    "no resuming": Case(
        STOP, f"{TRAIN} exp_manager.resume_if_exists=false", "holds a run", START_ANEW, NEW_RUN
    ),
    "no resuming, shared": Case(
        f"{STOP} {SHARED}",
        f"{TRAIN} {SHARED} exp_manager.resume_if_exists=false",
        "holds a run",
        START_ANEW,
        NEW_RUN,
    ),
    "nothing to resume": Case(
        STOP,
        f"train my.yaml {DIR}=new exp_manager.resume_ignore_no_checkpoint=false",
        "has no checkpoint",
        add("Set"),
        NEW_RUN,
    ),
    "overwriting": Case(
        f"{KEEP}.every_n_train_steps=3",
        f"{TRAIN} {FROM}=run/checkpoints/step-3",
        "would overwrite",
        START_ANEW,
        RESUMED,
    ),
    "all corrupt": Case(
        STOP,
        TRAIN,
        "move them away",
        remove(r"checkpoint in (\S+) is"),
        NEW_RUN,
        damage_checkpoints,
    ),
    "unreadable settings": Case(
        STOP, TRAIN, "Copy it back", restore_settings, RESUMED, write("run/settings.json")
    ),
    # Folders.
    "foreign step, move it": Case(
        STOP,
        TRAIN,
        "not a loomtrain checkpoint",
        remove(r"(\S+) is not a"),
        RESUMED,
        write("run/checkpoints/step-9/notes"),
    ),
    "foreign step, other folder": Case(
        STOP,
        f"train my.yaml {DIR}=new {SHARED}",
        "not a loomtrain checkpoint",
        give(r"folder with (\S+)\.", "own"),
        NEW_RUN,
        write("shared/step-9/notes"),
    ),
    "folder in use, delete": Case(
        STOP,
        f"train my.yaml {DIR}=new {SHARED}",
        "is in use",
        remove(r"can delete (\S+)"),
        NEW_RUN,
        OWNER,
    ),
    "folder in use, other folder": Case(
        STOP,
        f"train my.yaml {DIR}=new {SHARED}",
        "is in use",
        give(r"run another (\S+)\.", "own"),
        NEW_RUN,
        OWNER,
    ),
    "folder is a file": Case(
        STOP,
        f"train my.yaml {DIR}=new {SHARED}/x",
        "cannot be",
        give(r"(?:Check|Set) (\S+_dir)\.", "own"),
        NEW_RUN,
        write("shared"),
    ),
    "someone's files": Case(
        STOP,
        f"train my.yaml {DIR}=mine",
        "would replace",
        START_ANEW,
        NEW_RUN,
        write("mine/model/notes"),
    ),
    # Starting from another run's checkpoint.
    "no steps left, weights": Case("", BRANCH, "ends at step 4", add("weights with"), NEW_RUN),
    "no steps left, longer": Case("", BRANCH, "ends at step 4", give(r"Raise (\S+),", 5), RESUMED),
    "other classes": Case(
        STOP,
        f"{BRANCH} {OTHER_CLASSES}",
        "other classes",
        add("new head with"),
        NEW_RUN,
        rename_classes,
    ),
    "other adapter, its settings": Case(
        f"{STOP} {ADAPTED}",
        f"{BRANCH} {LORA}=4",
        "other LoRA settings",
        copy_from_config(ITS_CONFIG, LORA),
        RESUMED,
    ),
    "other adapter, merge": Case(
        f"{STOP} {ADAPTED}",
        f"{BRANCH} {LORA}=4",
        "other LoRA settings",
        export_and_name_it,
        NEW_RUN,
    ),
    "other model": Case(
        f"{STOP} {LLAMA}",
        f"{BRANCH} {LLAMA} model.ffn_hidden_size=16",
        "different model",
        copy_from_config(ITS_CONFIG, "model.ffn_hidden_size"),
        RESUMED,
    ),
    "forgotten setting": Case(
        f"{STOP} {LLAMA} model.rope_theta=50",
        f"{BRANCH} {LLAMA}",
        "Add that setting",
        add("was trained with"),
        RESUMED,
    ),
    "other split, none": Case(
        f"{STOP} {HELD_OUT}",
        f"{BRANCH} {HELD_OUT} data.val_fraction=0.4",
        "could take rows",
        add("or set"),
        RESUMED,
    ),
    "other split, unseen": Case(
        f"{STOP} {HELD_OUT}",
        f"{BRANCH} {HELD_OUT} data.val_fraction=0.4",
        "could take rows",
        give(r"not seen with (\S+),", "unseen.jsonl"),
        RESUMED,
    ),
    "all rows trained": Case(
        STOP,
        f"{BRANCH} {HELD_OUT}",
        "nothing to validate on",
        add("without validation with"),
        RESUMED,
    ),
    "a model for a checkpoint": Case(
        "", f"{BRANCH}/model", "Hugging Face model", add("weights, set"), NEW_RUN
    ),
    "a run without checkpoints": Case(
        NO_CHECKPOINTS, BRANCH, "has no checkpoint", add("model, set"), NEW_RUN
    ),
    "no such checkpoint": Case(
        STOP, f"{BRANCH}/checkpoints/step-7", "does not exist", name_the_example, RESUMED
    ),
    # A finished run.
    "no checkpoint, longer": Case(
        NO_CHECKPOINTS,
        f"{TRAIN} {NO_CHECKPOINTS} trainer.max_steps=5",
        "without a checkpoint",
        START_ANEW,
        NEW_RUN,
    ),
    "no checkpoint, edited data": Case(
        NO_CHECKPOINTS,
        f"{TRAIN} {NO_CHECKPOINTS}",
        "data has changed",
        START_ANEW,
        NEW_RUN,
        edit_data,
    ),
    "no checkpoint, edited model": Case(
        NO_CHECKPOINTS,
        f"{TRAIN} {NO_CHECKPOINTS}",
        "The model, or",
        START_ANEW,
        NEW_RUN,
        edit_base_config,
    ),
    "no checkpoint, no model": Case(
        NO_CHECKPOINTS,
        f"{TRAIN} {NO_CHECKPOINTS}",
        "cannot be exported",
        START_ANEW,
        NEW_RUN,
        lose("run/model"),
    ),
    "other precision": Case(
        "", f"{TRAIN} precision=mixed_precision", "has finished in fp32", START_ANEW, NEW_RUN
    ),
    "other validation": Case(
        "", f"{TRAIN} data.val_dir=unseen.jsonl", "do not answer", run_named_command, "(7 examples)"
    ),
    "other monitor": Case(
        "", f"{TRAIN} {BEST} {KEEP}.monitor=val_f1", "no best step", START_ANEW, NEW_RUN
    ),
    "corrupt best": Case(
        OVERFIT,
        f"{TRAIN} {OVERFIT}",
        "is corrupt",
        add("last step, add"),
        "exported again",
        lose_model_and_best,
    ),
    # Scoring.
    "scored as another model": Case(
        STOP,
        f"evaluate my.yaml {FROM}=run model.num_layers=2",
        "different model",
        run_named_command,
        SCORED,
    ),
    "scored with other classes": Case(
        STOP,
        f"evaluate my.yaml {FROM}=run {OTHER_CLASSES}",
        "other classes",
        run_named_command,
        SCORED,
        rename_classes,
    ),
    "scored on another split": Case(
        HELD_OUT,
        "evaluate run data.val_fraction=0.4",
        "could take rows",
        give(r"not seen with (\S+)\.", "unseen.jsonl"),
        SCORED,
    ),
    "model scored on another split": Case(
        f"{HELD_OUT} {NO_CHECKPOINTS}",
        "evaluate run data.val_fraction=0.4",
        "may hold out",
        give(r"not seen with (\S+)\.", "unseen.jsonl"),
        SCORED,
    ),
    "trained rows scored": Case(
        "",
        "evaluate run data.val_dir=train.jsonl",
        "nothing to validate on",
        add("all the same, set"),
        "(29 examples)",
    ),
    "exported model scored": Case(
        "", "evaluate run/model", "exported model", run_named_command, SCORED
    ),
    "no weights": Case(
        STOP,
        "evaluate run",
        "neither a checkpoint",
        run_named_command,
        "Scoring model.pretrained",
        lose("run/checkpoints"),
    ),
    "two sources of weights": Case(
        STOP, f"evaluate run {FROM}=run", "Leave out the second", leave_out_the_second, SCORED
    ),
    "base of an adapter is gone": Case(
        ADAPTED, "export run out", "is gone", move_base_back, "out", move_base
    ),
}
ALWAYS_RUN = ("other rate, go on", "a model for a checkpoint")


@pytest.fixture(scope="module")
def put_run_here(zoo, tmp_path_factory):
    """Return a function that fills a folder with a run and its inputs, and returns the folder.

    A run records its paths, so each is trained once, and put back in the same place for each case.
    """
    root = tmp_path_factory.mktemp("advice")
    folder = root / "here"

    @cache
    def trained(overrides):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(zoo.folder("bert_classes"), folder / "base")
        with chdir(folder):
            write_inputs(zoo)
            status = INTERRUPTED if STOP in overrides else 0
            command(*TRAIN.split(), *overrides.split(), status=status)
        return folder.rename(root / str(len(list(root.iterdir()))))

    def put_run_here(overrides):
        original = trained(overrides)
        shutil.rmtree(folder, ignore_errors=True)
        return shutil.copytree(original, folder)

    return put_run_here


def write_inputs(zoo):
    for seed, (name, count) in enumerate({"train": 29, "val": 13, "unseen": 7}.items()):
        write_rows(Path(f"{name}.jsonl"), zoo.rows("bert_classes", count, seed))
    settings = yaml.safe_load(zoo.config("bert_classes").read_text())
    settings["trainer"]["max_steps"] = 4
    settings["data"] |= {"train_dir": "train.jsonl", "val_dir": "val.jsonl", "micro_batch_size": 12}
    settings["model"]["pretrained"] = "base"
    Path("my.yaml").write_text(yaml.safe_dump(settings))


@pytest.mark.parametrize(
    "name",
    [name if name in ALWAYS_RUN else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_the_advice_lets_the_command_go_on(put_run_here, name):
    case = CASES[name]
    with chdir(put_run_here(case.run)):
        case.mishap()
        words = case.refused.split()
        message = command(*words, status=MISTAKE)
        assert case.says in message
        assert case.then in command(*case.follow(message, words))


@pytest.mark.slow
def test_a_second_job_in_a_directory_can_start_a_new_run(put_run_here):
    with chdir(put_run_here(STOP)), FileLock("run/.lock"):
        message = command(*TRAIN.split(), status=MISTAKE)
        assert NEW_RUN in command(*START_ANEW(message, TRAIN.split()))
