"""Finding a few-shot run's starting models, without importing torch."""

from dataclasses import dataclass, replace
from typing import Any, Self

from snugfit.core.console import log
from snugfit.core.errors import UserError, first_line, flag, listed
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.run_folder import RunFolder
from snugfit.models import starts
from snugfit.models.config import fills_masks, trained_labels, trained_task
from snugfit.models.hub import ModelFolder, locate
from snugfit.tasks.fewshot.inference import can_infer

WITH_PATTERNS = ("pet", "ipet", "adapet")
_OPTIONS = ("model", "student", "cloze_model", "nli_model")
_DEFAULTS = {"fast", *(start.name for start in starts.STARTS)}


@dataclass(frozen=True)
class Models:
    """The starting models of a few-shot run.

    Attributes:
        names: Each model's name, by the option that gives it, or for which it is the default.
        found: Their folders. A default that is still being weighed has none.
        student, cloze, nli: The option that names the final model, and those of the masked LM
            and the inference model, if any.
    """

    found: dict[str, ModelFolder]
    names: dict[str, str]
    tokenizer: ModelFolder  # of --model
    student: str
    cloze: str | None
    nli: str | None

    def tokenizer_of(self, option: str) -> ModelFolder:
        return self.tokenizer if option == "model" else self.found[option]

    def name_of(self, option: str) -> str:
        return self.found[option].name if option in self.found else self.names[option]

    @property
    def student_infers(self) -> bool:
        """Whether the student starts from the inference model."""
        return self.nli is not None and self.names[self.nli] == self.names[self.student]

    def with_cloze(self, name: str) -> Self:
        return replace(self, names=self.names | {"cloze_model": name}, cloze="cloze_model")

    def with_nli(self, name: str) -> Self:
        """Add an inference model, as a teacher and as the student."""
        names = self.names | {"nli_model": name, "student": name}
        return replace(self, names=names, student="student", nli="nli_model")


def default_name(trained_on: str, is_english: bool) -> str:
    return starts.ranked((trained_on,), is_english, is_large=False)[0].name


def find_models(
    method: str, options: FewshotOptions, folder: RunFolder, is_english: bool, is_pair: bool
) -> Models:
    """Locate the models that a run cannot do without. A resumed run has those that it had."""
    is_alike = folder.earlier and folder.earlier["settings"].get("method") == method
    earlier = folder.earlier if is_alike else None  # any other is refused later, with the reason
    names = _names(options, earlier)
    if "model" not in names:
        names["model"] = _default_model(method, options, folder, is_english)
    found = {key: folder.starting_model(name, options, key) for key, name in names.items()}

    can_fill = fills_masks(found["model"].config())
    if method == "auto" and options.adapt and not (options.cloze_model or can_fill):
        name = names.setdefault("cloze_model", default_name(starts.MASKED_LM, is_english))
        found["cloze_model"] = folder.starting_model(name, options, "cloze_model")
    cloze: str | None = "cloze_model" if "cloze_model" in found else "model"
    does_without = options.cloze_model == "none" or (cloze == "model" and not can_fill)
    if (method == "setfit" or (method == "auto" and does_without)) and not options.adapt:
        cloze = None
    if cloze and not fills_masks(found[cloze].config()):
        use = "patterns need" if method != "setfit" and not options.adapt else "--adapt needs"
        raise UserError(
            f"{found[cloze].name} has no trained masked-LM head, which {use}. Give {flag(cloze)} "
            f"one that has, such as {default_name(starts.MASKED_LM, is_english)}."
        )

    nli = None
    if "nli_model" in found:
        nli = "nli_model"
        _check_nli(found[nli])
    elif method == "auto" and is_pair and not options.nli_model and _infers(found["model"]):
        # A run whose plan is older than that field took this model for an ordinary one.
        nli = "model" if not earlier or "keeps_head" in earlier["plan"] else None
    tokenizer = locate(options.tokenizer, weights=False) if options.tokenizer else found["model"]
    student = "student" if "student" in found else "model"
    return Models(found, names, tokenizer, student, cloze, nli)


def fetched(models: Models, options: FewshotOptions, folder: RunFolder) -> Models | None:
    """Locate the default teacher that has no folder yet, or warn and return None."""
    found = dict(models.found)
    for option in models.names.keys() - found.keys():
        try:
            found[option] = folder.starting_model(models.names[option], options, option)
            if option == models.nli:
                _check_nli(found[option])
        except UserError as error:
            log.warning(f"Leaving out a default teacher. {first_line(error)}.")
            return None
    return replace(models, found=found)


def _names(options: FewshotOptions, earlier: dict[str, Any] | None) -> dict[str, str]:
    """Return the models that the options name, and the defaults that an earlier run took."""
    had = {key: earlier["options"].get(key) for key in earlier["fingerprints"]} if earlier else {}
    names = {key: name for key in _OPTIONS if (name := had.get(key)) in _DEFAULTS}
    names |= {key: name for key in _OPTIONS if (name := getattr(options, key))}
    names = {key: name for key, name in names.items() if name != "none" or key == "model"}
    if "nli_model" in names and ("student" in had if earlier else not options.model):
        names["student"] = names["nli_model"]
    return names


def _default_model(
    method: str, options: FewshotOptions, folder: RunFolder, is_english: bool
) -> str:
    """Name the default --model: a multilingual one for other languages, if it can be had."""
    kind = starts.MASKED_LM if method in WITH_PATTERNS else starts.SIMILARITY
    english = default_name(kind, True) if method in WITH_PATTERNS else "fast"
    if is_english or options.tokenizer:
        return english
    name = default_name(kind, False)
    try:
        folder.starting_model(name, options)
    except UserError as error:
        log.warning(f"Going on with an English model, which will do worse. {first_line(error)}.")
        return english
    log.info(f"Starting from {name}, since the texts are not in English")
    return name


def _infers(model: ModelFolder) -> bool:
    config = model.config()
    return trained_task(config) == "classify" and can_infer(trained_labels(config))


def _check_nli(model: ModelFolder) -> None:
    if not _infers(model):
        raise UserError(
            f"{model.name} is not an inference model: it has no class named entailment among "
            f"{listed(trained_labels(model.config()), 4)}.\nGive --nli-model one that has, such as "
            f"{default_name(starts.INFERENCE, True)}."
        )
