"""Chooses the next tokens on the device, in stages that run only if some request needs them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpu._vllm.stages import Stage, zeros

# One replay changes this many logits, each for a bias, a penalty or a ban.
_CHANGES = 2048
# vLLM takes no more `logprob_token_ids` than this.
_NAMED_TOKENS = 128
# These are a logit's bias, the repetition penalty that it takes, and what is then subtracted.
_Change = tuple[float, float, float]


@dataclass
class Request:
    tokens: list[int]
    """The prompt, and then the answer so far."""
    prompt_length: int
    params: Any
    seed: int
    pages: list[int]
    computed: int
    grammar: np.ndarray | None = None
    """It has a bit for each token that may come next."""
    prompt_scores: list["Scores"] = field(default_factory=list)

    def changes(self) -> dict[int, _Change]:
        params, answer = self.params, self.tokens[self.prompt_length :]
        biases = params.logit_bias or {}
        repeated = set(self.tokens if params.repetition_penalty != 1 else ())
        counts = Counter(answer if params.frequency_penalty or params.presence_penalty else ())
        lowered = {
            t: params.frequency_penalty * n + params.presence_penalty for t, n in counts.items()
        }
        banned = list(params.all_stop_token_ids if len(answer) < params.min_tokens else ())
        for *before, last in params.bad_words_token_ids or ():
            if answer[max(len(answer) - len(before), 0) :] == before:
                banned.append(last)
        lowered |= dict.fromkeys(banned, np.inf)
        return {
            token: (
                biases.get(token, 0),
                params.repetition_penalty if token in repeated else 1,
                lowered.get(token, 0),
            )
            for token in {*biases, *repeated, *lowered}
        }

    def uniform(self) -> float:
        """This follows from the seed and the position, so no batch and no preemption changes it."""
        generator = np.random.default_rng([self.seed % 2**64, len(self.tokens)])
        return float(generator.random(dtype=np.float32))


@dataclass(frozen=True)
class Scores:
    """A row holds a token, and then the most likely ones or those that its request has named."""

    tokens: np.ndarray
    values: np.ndarray
    ranks: np.ndarray


def _least_kept(probabilities: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """Return for each row the greatest bound such that those from it on weigh as much as wanted.

    This finds the bound's bits one by one, since to sort a vocabulary takes far longer.
    """
    bits = torch.zeros_like(wanted, dtype=torch.int32)
    for place in reversed(range(30)):
        tried = bits | 1 << place
        kept = weights.where(probabilities >= tried.view(torch.float32), 0).sum(1, keepdim=True)
        bits = tried.where(kept >= wanted, bits)
    return bits.view(torch.float32)


class Sampler:
    """Serves up to a fixed number of rows. Its stages change `logits` and `tokens` in place."""

    def __init__(self, rows: int, logits_of: Callable[[Tensor], Tensor], model_config: Any) -> None:
        self.rows, self._logits_of, self._mode = rows, logits_of, model_config.logprobs_mode
        self._vocabulary = size = model_config.get_vocab_size()
        self._top = size if model_config.max_logprobs < 0 else min(model_config.max_logprobs, size)
        self._raw, self._logits = zeros(rows, size), zeros(rows, size)
        self._tokens = zeros(rows, dtype=torch.int64)
        stage = functools.partial(Stage, is_eager=model_config.enforce_eager)
        self._begin = stage(self._compute, np.zeros(rows, np.int64))
        self._change = stage(
            self._apply_changes,
            np.full(_CHANGES, rows * size, np.int64),
            np.zeros((_CHANGES, 3), np.float32),
        )
        self._mask = stage(self._apply_mask, np.full((rows, -(-size // 32)), -1, np.int32))
        self._cool = stage(self._apply_temperature, np.array([[1, 0]] * rows, np.float32))
        self._cut = stage(self._apply_top_k_and_p, np.array([[size, 1]] * rows, np.float32))
        self._draw = stage(self._draw_tokens, np.full((rows, 1), -1, np.float32))
        self._score = stage(
            self._score_tokens,
            np.full(rows, -1, np.int64),
            np.zeros((rows, _NAMED_TOKENS), np.int64),
        )
        self.stages = [
            self._begin,
            self._change,
            self._mask,
            self._cool,
            self._cut,
            self._draw,
            self._score,
        ]

    def _compute(self, places: Tensor) -> None:
        self._raw.copy_(self._logits_of(places))
        self._logits.copy_(self._raw)
        self._tokens.copy_(self._raw.argmax(1))

    def _apply_changes(self, places: Tensor, changes: Tensor) -> None:
        # The changes that are padding go to one more logit, which is dropped.
        logits = torch.cat([self._logits.flatten(), self._logits.new_zeros(1)])
        bias, penalty, lowered = changes.unbind(1)
        chosen = logits[places] + bias
        logits[places] = (chosen / penalty).where(chosen > 0, chosen * penalty) - lowered
        self._logits.copy_(logits[:-1].view_as(self._logits))

    def _apply_mask(self, words: Tensor) -> None:
        bits = words[..., None] >> torch.arange(32, dtype=torch.int32, device="tpu") & 1
        self._logits.masked_fill_(bits.flatten(1)[:, : self._vocabulary] == 0, -torch.inf)

    def _apply_temperature(self, options: Tensor) -> None:
        temperature, min_p = options.chunk(2, 1)
        self._logits.div_(temperature)
        is_rare = self._logits < self._logits.amax(1, keepdim=True) + min_p.log()
        self._logits.masked_fill_(is_rare, -torch.inf)

    def _apply_top_k_and_p(self, options: Tensor) -> None:
        top_k, top_p = options.chunk(2, 1)
        p = self._logits.softmax(1)
        p = p.where(p >= (by_count := _least_kept(p, torch.ones_like(p), top_k)), 0)
        by_mass = _least_kept(p, p, top_p * p.sum(1, keepdim=True)).where(top_p < 1, 0)
        self._logits.masked_fill_(p < by_count.maximum(by_mass), -torch.inf)

    def _draw_tokens(self, uniform: Tensor) -> None:
        """A negative number asks for the most likely token."""
        p = self._logits.softmax(1)
        sums = p.cumsum(1)
        # Rounding must not give a turn to a token that is ruled out.
        is_reached = (sums > uniform * sums[:, -1:]) & (p > 0) & (uniform >= 0)
        self._tokens.copy_(
            is_reached.int().argmax(1).where(is_reached.any(1), self._logits.argmax(1))
        )

    def _score_tokens(self, given: Tensor, named: Tensor) -> tuple[Tensor, ...]:
        """A token that is not given is the one that was chosen."""
        values = self._logits if self._mode.startswith("processed") else self._raw
        values = values.log_softmax(1) if self._mode.endswith("logprobs") else values
        first = given.where(given >= 0, self._tokens)[:, None]
        tokens = torch.cat([first, values.topk(self._top).indices, named], 1)
        chosen = values.gather(1, tokens)
        return tokens.int(), chosen, (values >= chosen[:, :1]).sum(1)

    def _run(self, stage: Stage, rows: Sequence[Any]) -> None:
        """Run a stage of one input, if any row has a value for it."""
        if any(row is not None for row in rows):
            (values,) = stage.blanks()
            for index, row in enumerate(rows):
                values[index] = values[index] if row is None else row
            stage(values)

    def _changes(self, requests: Sequence[Request]) -> Iterator[list[np.ndarray]]:
        changes = [
            (row * self._vocabulary + token, change)
            for row, request in enumerate(requests)
            for token, change in request.changes().items()
            # A tokenizer may have tokens that the model lacks.
            if 0 <= token < self._vocabulary
        ]
        for start in range(0, len(changes), _CHANGES):
            some, (places, values) = changes[start : start + _CHANGES], self._change.blanks()
            places[: len(some)], values[: len(some)] = zip(*some, strict=True)
            yield [places, values]

    def _allowed(self, request: Request) -> np.ndarray | None:
        if not request.params.allowed_token_ids:
            return request.grammar
        bits = np.zeros(-(-self._vocabulary // 32) * 32, bool)
        bits[[token for token in request.params.allowed_token_ids if token < self._vocabulary]] = (
            True
        )
        words = np.packbits(bits, bitorder="little").view(np.int32)
        return words if request.grammar is None else words & request.grammar

    def sample(self, places: Sequence[int], requests: Sequence[Request]) -> list[int]:
        """Return each request's next token, given the place of its last hidden state."""
        self._run(self._begin, places)
        changes, masks = list(self._changes(requests)), list(map(self._allowed, requests))
        for values in changes:
            self._change(*values)
        self._run(self._mask, masks)
        drawn = [each.params if each.params.temperature else None for each in requests]
        self._run(self._cool, [p and (p.temperature, p.min_p) for p in drawn])
        cut = [p if p and (p.top_k > 0 or p.top_p < 1) else None for p in drawn]
        self._run(
            self._cut, [p and (p.top_k if p.top_k > 0 else self._vocabulary, p.top_p) for p in cut]
        )
        if changes or any(drawn) or any(mask is not None for mask in masks):
            self._run(self._draw, [r.uniform() if r.params.temperature else -1 for r in requests])
        tokens: list[int] = self._tokens.tolist()
        return tokens[: len(requests)]

    def scores_of_samples(self, requests: Sequence[Request]) -> Scores:
        return self._scores([], [each.params.logprob_token_ids or [] for each in requests])

    def scores_of_prompt(self, places: Sequence[int], tokens: Sequence[int]) -> Scores:
        self._run(self._begin, places)
        return self._scores(tokens, [[]] * len(tokens))

    def _scores(self, tokens: Sequence[int], named: Sequence[list[int]]) -> Scores:
        given, lists = self._score.blanks()
        given[: len(tokens)] = tokens
        for row, each in enumerate(named):
            lists[row, : len(each)] = each
        found, values, ranks = (x.cpu().numpy()[: len(named)] for x in self._score(given, lists))
        for row, each in enumerate(named):
            for table in (found, values):
                table[row, 1 : 1 + len(each)] = table[row, 1 + self._top :][: len(each)]
        return Scores(found, values, ranks)
