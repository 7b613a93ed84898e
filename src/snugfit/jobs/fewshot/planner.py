"""Planning a few-shot run for a choice of models, which need not have been downloaded."""

import re
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from snugfit.core.errors import UserError
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.speed import Speed
from snugfit.jobs import defaults
from snugfit.jobs.fewshot import budget
from snugfit.jobs.fewshot.budget import Costs
from snugfit.jobs.fewshot.inputs import Inputs
from snugfit.jobs.fewshot.models import Models
from snugfit.jobs.fewshot.plan import Approach, FewshotSizes, Plan
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.training.costs import Cost
from snugfit.models.loading import load_config, load_tokenizer, new_config
from snugfit.models.starts import INFERENCE, STARTS
from snugfit.tasks.fewshot.patterns import Pattern

_PAPER_LENGTH = 256


@dataclass
class Planner:
    """Estimates what plans cost on this device.

    Attributes:
        word_sizes: The distinct lengths of the label words, in tokens.
    """

    inputs: Inputs
    options: FewshotOptions
    speed: Speed
    word_sizes: tuple[int, ...] = (1,)
    _tokenizers: dict[Any, Tokenizer] = field(default_factory=dict)

    def plan(self, models: Models, use: Approach) -> Plan:
        """Return the largest plan that fits the budget, or else the smallest."""
        return budget.choose_plan(self.options, self.sizes(models, use), self._costs(models, use))

    def fits(self, models: Models, use: Approach) -> bool:
        return self.seconds(models, self.plan(models, use)) <= budget.allowed(self.options)

    def seconds(self, models: Models, plan: Plan) -> float:
        sizes, costs = self.sizes(models, plan.approach), self._costs(models, plan.approach)
        return budget.estimate(plan, self.options, sizes, costs)

    def sizes(self, models: Models, use: Approach) -> FewshotSizes:
        inputs = self.inputs
        cloze, student = (_config(models, x or models.student) for x in (models.cloze, None))
        asks = models.cloze is not None and self.options.cloze_model != "none"
        return FewshotSizes(
            method=inputs.method,
            counts=inputs.counts,
            pool=inputs.pool.count if inputs.pool else 0,
            patterns=len(inputs.prompts) * asks,
            word_sizes=self.word_sizes,
            lrs=(defaults.fine_tuning_lr(cloze), defaults.fine_tuning_lr(student)),
            approach=use,
            has_nli=models.nli is not None,
            student_infers=models.student_infers,
        )

    def tokenizer(self, models: Models, option: str) -> Tokenizer:
        """Load a located model's tokenizer, with its token limit."""
        folder = models.tokenizer_of(option)
        if (key := (models.found[option], folder)) not in self._tokenizers:
            config, given = load_config(models.found[option]), self.options.max_length
            hf_tokenizer = load_tokenizer(folder, config)
            texts = max(len(self.inputs.columns.text), 1 + (option == models.nli))
            length = defaults.max_length(given, config, hf_tokenizer, texts, self.inputs.preview)
            if self.options.preset and not given:
                length = min(length, _PAPER_LENGTH)
            self._tokenizers[key] = Tokenizer(hf_tokenizer, length)
        hf_tokenizer = self._tokenizers[key].hf_tokenizer
        if option == models.cloze and (hf_tokenizer.mask_token is None or not hf_tokenizer.is_fast):
            raise UserError(
                f"The tokenizer of {folder.name} lacks a mask token or a tokenizer.json. Use a "
                "masked LM that has both."
            )
        return self._tokenizers[key]

    def _costs(self, models: Models, use: Approach) -> Costs:
        """`auto` counts every model's tokens with the tokenizer of --model, which is at hand."""
        inputs, texts = self.inputs, [row.texts for row in self.inputs.preview]
        tokenizer = self.tokenizer(models, "model" if inputs.method == "auto" else models.student)
        tokens = asked = tokenizer.encode(texts).tokens / len(texts)

        def added(*templates: str) -> float:
            bare = [re.sub(r"\{text.*?\}|[{}]", "", template) for template in templates]
            return fmean(map(len, tokenizer.encode_phrases(bare))) if bare else 0

        def cost(option: str | None, tokens: float) -> Cost:
            return Cost.of(_config(models, option or models.student), tokens, self.speed)

        if inputs.method == "auto":
            asked += added(inputs.prompts[0].pattern)
        elif inputs.prompts and models.cloze:
            cloze, masks = self.tokenizer(models, models.cloze), [1] * len(texts)
            filled = (Pattern(prompt.pattern, inputs.columns.text) for prompt in inputs.prompts)
            asked = fmean(each.encode(texts, cloze, masks).tokens for each in filled) / len(texts)
        return Costs(
            cloze=cost(models.cloze, asked),
            student=cost(models.student, tokens),
            encoder=cost("model", tokens),
            nli=cost(models.nli, tokens + added(*use.hypotheses)),
        )


def _config(models: Models, option: str) -> Any:
    """Load a model's config or, for a default that is being weighed, make one of its size."""
    start = next((start for start in STARTS if start.name == models.names[option]), None)
    # The plan that an inference model was downloaded for must not change afterwards.
    if start is None or (option in models.found and start.trained_on != INFERENCE):
        return load_config(models.found[option])
    width, depth = start.hidden_size, start.num_hidden_layers
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    return new_config({"model_type": "bert", **shape})
