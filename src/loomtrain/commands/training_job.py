"""One rank's part in `train`, from claiming the run directory to writing the summary."""

import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.checkpoint.claim import claimed
from loomtrain.checkpoint.meta import TrainState
from loomtrain.config.run_settings import RunSettings, secrets_of
from loomtrain.config.secrets import redacted
from loomtrain.engine.evaluation import ValidationDetails
from loomtrain.engine.rank import RankRun
from loomtrain.errors import PermanentError
from loomtrain.launch.control import RankControl
from loomtrain.lightning import users_callbacks
from loomtrain.lightning.loggers import create_loggers, logging_to
from loomtrain.lightning.loop import LoopOutcome, TrainingLoop
from loomtrain.run import restore
from loomtrain.run.announce import describe_training, without_those_of_initial_weights
from loomtrain.run.best import STATE_KEY, BestStep
from loomtrain.run.closing import describe_ending, describe_nothing_to_do
from loomtrain.run.compare import Identity
from loomtrain.run.directory import RunDirectory
from loomtrain.run.divergence import DIVERGENCE_ADVICE, sign_of_divergence
from loomtrain.run.exporter import Exporter
from loomtrain.run.finished import standing_result
from loomtrain.run.fit import check_fit, with_enough_validations
from loomtrain.run.history import keep_history
from loomtrain.run.lookup import unfinished_run_nearby
from loomtrain.run.report import write_run_report
from loomtrain.run.saver import Saver
from loomtrain.run.saving import Lineage, checkpoint_manager
from loomtrain.run.score_tables import score_tables
from loomtrain.run.sole_writer import sole_writer
from loomtrain.run.start import Fork, Fresh, Resume, Start
from loomtrain.run.summarize import gather_usage, make_summary
from loomtrain.run.summary import Summary
from loomtrain.run.tagged_json import from_tagged
from loomtrain.utils import console
from loomtrain.utils.notice import Notice


def train_on_rank(run: RankRun, control: RankControl, callbacks: bytes | None) -> dict[str, Any]:
    """Return what summary.json holds.

    If a script has sent its pickled `callbacks`, what they have recorded is added for it.
    """
    from_script = pickle.loads(callbacks) if callbacks else []
    config = with_enough_validations(run.config, run.sampler)
    run = replace(run, spec=replace(run.spec, config=config))
    result = TrainingJob(run, control, from_script).carry_out().to_json()
    if from_script:
        result["callbacks"] = list(map(users_callbacks.plain_attributes, from_script))
    return result


@dataclass(frozen=True)
class Progress:
    """What `restore` has made ready. Training moves it on, and the last phases read it."""

    train_state: TrainState
    best: BestStep
    saver: Saver
    has_history: bool  # the steps before this start were trained in the same directory
    is_resumed: bool  # it goes on from the run's own checkpoint, with the same settings


class TrainingJob:
    """One start of a run, which takes it as far as it gets. Every rank goes through each phase."""

    def __init__(self, run: RankRun, control: RankControl, from_script: Sequence[object]) -> None:
        self.run = run
        self.control = control
        self.from_script = from_script
        self.settings = run.config.exp_manager
        self.group = run.mesh.object_group
        self.directory = RunDirectory(run.config, control.fence)
        self.checkpoints = checkpoint_manager(run, self.directory)
        self.exporter = Exporter(self.directory, self.checkpoints, self.group)
        self.held = ExitStack()  # what is released when the job ends
        self._has_announced = False

    @cached_property
    def identity(self) -> Identity:
        """What checkpoints are compared with. Hashing a base is slow, so it follows the claim."""
        return restore.identity_of(self.run)

    def carry_out(self) -> Summary:
        with self.held:
            self.claim()
            summary = standing_result(self.run, self.identity, self.directory, self.checkpoints)
            if summary is not None:
                return self.complete_results(summary)

            callbacks = users_callbacks.make_callbacks(self.run, self.from_script)
            progress = self.restore(callbacks)
            loggers = self.begin(progress)
            outcome = self.train(progress, callbacks, loggers)
            exported_step = self.export(progress, outcome)
            return self.summarize(progress, outcome, exported_step)

    def claim(self) -> None:
        """Keep other jobs, and the earlier attempts of this one, out of the run directory."""
        self.held.enter_context(sole_writer(self.directory, self.group))

    def complete_results(self, summary: Summary) -> Summary:
        """Write whatever a finished run lacks of its results, or is now asked for."""
        console.say(describe_nothing_to_do(self.directory, summary))
        updated = self.exporter.export_again(summary) if self.settings.export_model else summary
        if self.run.mesh.rank == 0 and (updated != summary or not self.directory.report.exists()):
            write_run_report(self.directory, updated)
        return updated

    def restore(self, callbacks: list[Callback]) -> Progress:
        """Decide where the run starts, and load the weights and all other state from there."""
        if self.settings.create_checkpoint_callback:
            self.group.on_first_rank(self.checkpoints.refuse_foreign_folders)
        start, lineage = self.checkpoints.with_latest(self._load_start)
        train_state = restore.train_state_at(start)
        users_callbacks.load_states(callbacks, train_state)

        # A run that starts from another's checkpoint has neither a best step nor a save yet.
        has_history = restore.continues_directory(start)
        best = BestStep.for_run(
            self.run.config, self.run.spec.data.validation_digests, len(self.run.validation_batches)
        )
        if has_history and self.run.validation_batches:
            self._restore_best(best, train_state, isinstance(start, Resume))
        saver = Saver(
            self.run,
            self.directory,
            self.checkpoints,
            train_state,
            lineage,
            best,
            callback_states=partial(users_callbacks.collect_states, callbacks, train_state),
            start_is_saved=has_history,
        )
        return Progress(train_state, best, saver, has_history, is_resumed=isinstance(start, Resume))

    def _load_start(self, latest: Checkpoint | None) -> tuple[Start, Lineage]:
        """Load the weights. If `latest` is corrupt, this is called again with the one before."""
        start, checkpoint = restore.find_start(self.run, self.identity, self.directory, latest)
        self.run = self.run.with_sampler(start.sampler)
        if not self._has_announced:
            self._announce(start)
            self._has_announced = True
        return start, restore.load(self.run, self.identity, start, checkpoint)

    def _announce(self, start: Start) -> None:
        run = self.run
        for notice in (*run.config.notices, *self._notices_of_spec(start), *self._check_fit(start)):
            console.say(str(notice))
        if isinstance(start, Fresh) and run.mesh.rank == 0:
            hint = unfinished_run_nearby(run.config)
            if hint:
                console.say(str(hint))
        place = "Run directory:" if start.sampler.start_step else "New run in"
        console.say("\n".join([*describe_training(run), f"{place} {self.directory.path}"]))

    def _notices_of_spec(self, start: Start) -> list[Notice]:
        if isinstance(start, Resume | Fork):
            return without_those_of_initial_weights(self.run.spec.notices)
        return list(self.run.spec.notices)

    def _check_fit(self, start: Start) -> list[Notice]:
        begun: RunSettings | None
        if isinstance(start, Resume | Fork):
            begun = start.saved.meta.settings
        else:
            begun = self.group.on_first_rank(self.directory.earlier_settings)
        width = self.run.spec.architecture.hidden_size
        return check_fit(self.run.config, start.sampler, width, begun)

    def _restore_best(self, best: BestStep, train_state: TrainState, is_resumed: bool) -> None:
        stored = from_tagged(train_state.callbacks.get(STATE_KEY))
        notice = best.restore(stored, has_validated=bool(train_state.validation))
        if notice:
            console.say(notice.text)
        self._forget_best_if_lost(best, train_state.step)
        if is_resumed and stored and stored["validation"] and best.step is None:
            train_state.validation = {}  # this step is scored again, and may be the best

    def _forget_best_if_lost(self, best: BestStep, current_step: int) -> None:
        """Forget a best step that is to be exported, if no sound checkpoint holds it."""
        if self.settings.export_model != "best" or best.step is None or best.step == current_step:
            return
        problem = self.exporter.problem_with(best.step)
        if problem:
            console.say(
                f"Warning: the best step so far, {best.step}, cannot be exported, since {problem}. "
                "The best is chosen anew."
            )
            best.forget()

    def begin(self, progress: Progress) -> list[Logger]:
        """Make the job's first writes, now that nothing has refused it. Return its loggers."""
        resumed_after = progress.train_state.step if progress.is_resumed else None
        loggers = create_loggers(self.directory, resumed_after)
        console.redact_logs_with(partial(redacted, secrets=secrets_of(self.run.config)))
        self.group.on_first_rank(lambda: self._begin_on_first_rank(progress, loggers))
        console.keep_rank_log(self.directory.path / "logs", self.run.mesh.rank)
        return loggers

    def _begin_on_first_rank(self, progress: Progress, loggers: list[Logger]) -> None:
        progress.saver.prove_saving()
        if self.settings.create_checkpoint_callback:
            self.held.enter_context(claimed(self.checkpoints.root, self.directory.owner()))
        state = progress.train_state
        layout = str(self.run.mesh.layout)
        self.directory.begin(state.step, state.validated, layout, self.run.spec.data.choices)
        keep_history(self.directory, self.run.spec.data.trained_keys, progress.has_history)
        progress.saver.protect_checkpoints()
        console.keep_transcript(self.directory.transcript)
        self.held.enter_context(logging_to(loggers, self.directory, progress.is_resumed))

    def train(
        self, progress: Progress, callbacks: list[Callback], loggers: list[Logger]
    ) -> LoopOutcome:
        """Run the steps that are left, and leave the last one validated and saved."""
        run = self.run
        state = progress.train_state
        saver = progress.saver
        loop = TrainingLoop(
            run, self.control, self.directory, state, progress.best, saver, callbacks, loggers
        )
        if run.compiler is not None and run.compiler.works:
            console.say(
                "Compiling the model. "
                "Unless its graphs are in the cache, the first step can take minutes."
            )
        self.held.enter_context(self.control.stop.interrupting_blocked_calls())
        self.control.stop.install_handlers()

        if run.validates_after(state.step) and (progress.is_resumed or state.step == 0):
            loop.validate()  # the initial model, or a validation that was interrupted
        if state.step < run.total_steps and not progress.best.out_of_patience:
            loop.fit()
        else:
            loop.end_fit()
        if loop.edited_at_end:  # the last scores and checkpoint are those of other weights
            state.validation = {}
            saver.forget_last_save()
        loop.validate()  # a callback may have ended the run early, or changed the weights
        if self._result_step(progress) == state.step:
            loop.recover_details()
        self.control.heartbeat.pause()

        if self.settings.create_checkpoint_callback and state.step > 0:
            saver.save(in_background=False)
            self.checkpoints.wait()
        return loop.outcome()

    def export(self, progress: Progress, outcome: LoopOutcome) -> int | None:
        """Write `model/`, if the run has finished and asks for it. Return that model's step."""
        if outcome.interrupted:
            return None
        self._fall_back_if_best_is_lost(progress, outcome)
        step = self._result_step(progress)
        is_last_step = step == progress.train_state.step
        if is_last_step:  # an earlier best is sound, whatever came after it
            self._refuse_divergence(progress.train_state)
        if not self.settings.export_model:
            return None

        if is_last_step and not self.settings.create_checkpoint_callback:
            progress.saver.save_weights()
        self.exporter.export_step(step)
        return step

    def _fall_back_if_best_is_lost(self, progress: Progress, outcome: LoopOutcome) -> None:
        best = progress.best
        if best.step is None or not self.settings.create_checkpoint_callback:
            return
        self._forget_best_if_lost(best, progress.train_state.step)
        if best.step is None:
            best.consider(progress.train_state.validation, outcome.details)

    def _result_step(self, progress: Progress) -> int:
        """Return the step whose weights and scores are the run's result."""
        if self.settings.export_model == "best" and progress.best.step is not None:
            return progress.best.step
        return progress.train_state.step

    def _refuse_divergence(self, train_state: TrainState) -> None:
        sign = sign_of_divergence(train_state, self.run.train_step.parameter_norm())
        if sign is None:
            return
        message = f"The run has diverged: {sign}, so no model is exported. {DIVERGENCE_ADVICE}"
        if self.settings.create_checkpoint_callback:
            message += f" Its checkpoints are in {self.checkpoints.root}"
        raise PermanentError(message)

    def summarize(
        self, progress: Progress, outcome: LoopOutcome, exported_step: int | None
    ) -> Summary:
        """Write the summary and the report, and say how the job went."""
        usage = gather_usage(self.run)
        details = self._details_of_result(progress, outcome)

        def on_first_rank() -> Summary:
            summary = make_summary(
                self.run,
                self.identity,
                self.directory,
                progress.train_state,
                progress.best,
                usage,
                details,
                interrupted=outcome.interrupted,
                first_step_seconds=outcome.first_step_seconds,
                exported_step=exported_step,
            )
            self.directory.write_summary(summary)

            tables = score_tables(summary.class_scores, summary.confusion)
            for line in describe_ending(self.run, self.directory, summary, tables.as_text()):
                console.say(line)
            write_run_report(self.directory, summary)
            return summary

        return self.group.on_first_rank(on_first_rank)

    def _details_of_result(self, progress: Progress, outcome: LoopOutcome) -> ValidationDetails:
        if outcome.interrupted:
            return ValidationDetails()
        if self._result_step(progress) == progress.train_state.step:
            return outcome.details
        return progress.best.details
