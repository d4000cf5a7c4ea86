"""Turns each of the scheduler's steps into replays of graphs of a few fixed sizes."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from torchtpu import _runtime
from torchtpu._vllm.attention import Sequences
from torchtpu._vllm.sampler import Request, Sampler, Scores
from torchtpu._vllm.stages import Stage, zeros
from torchtpu.tpu import devices


@dataclass(frozen=True)
class _Sizes:
    most_tokens: int
    """A step with more takes several replays."""
    most_padding: int
    """This many tokens take about as long as one more replay takes to read the weights."""


# The CPU's were measured with SmolLM2. A chip's follow from a v6e's 560 FLOPs for each byte.
_ON_HOST, _ON_CHIP = _Sizes(256, 16), _Sizes(2048, 256)
_SAMPLER_ROWS = (1, 8, 64)


@dataclass(frozen=True)
class _Span:
    """Some new tokens of one request, which lie in a replay from `place` on."""

    name: str
    start: int
    end: int
    place: int


def _joined(parts: Sequence[Scores]) -> Iterator[np.ndarray]:
    for name in ("tokens", "values", "ranks"):
        yield np.concatenate([getattr(part, name) for part in parts])


class Runner:
    def __init__(self, config: Any, model: Any) -> None:
        self._config, self._model = config, model
        self._requests: dict[str, Request] = {}
        # All ranks of one replica draw the same seeds, and so the same tokens.
        self._seeds = random.Random(
            f"{config.model_config.seed} {config.parallel_config.data_parallel_index}"
        )
        self._sizes = _ON_HOST if _runtime.describe()["platform"] == "cpu" else _ON_CHIP
        most = min(self._sizes.most_tokens, config.scheduler_config.max_num_batched_tokens)
        buckets = [1, *(1 << power for power in range(3, max((most - 1).bit_length(), 3) + 1))]
        self._hidden = zeros(
            buckets[-1], config.model_config.get_hidden_size(), dtype=config.model_config.dtype
        )
        self._forwards = {tokens: self._forward_of(tokens) for tokens in buckets}
        sequences = config.scheduler_config.max_num_seqs
        self._samplers = [
            Sampler(
                rows, lambda places: model.compute_logits(self._hidden[places]), config.model_config
            )
            for rows in _SAMPLER_ROWS
            if rows < 8 * sequences
        ]

    def _forward_of(self, tokens: int) -> Stage:
        rows = min(tokens, self._config.scheduler_config.max_num_seqs)
        pages = -(-self._config.model_config.max_model_len // self._config.cache_config.block_size)
        return Stage(
            self._forward,
            *(np.zeros(tokens, np.int64) for _ in range(2)),
            *(np.zeros(sizes, np.int32) for sizes in ((rows, pages), rows, rows + 1)),
            is_eager=self._config.model_config.enforce_eager,
        )

    def _forward(self, tokens: Tensor, positions: Tensor, *sequences: Tensor) -> None:
        with set_forward_context(Sequences(*sequences), self._config, len(tokens)):
            self._hidden[: len(tokens)] = self._model(input_ids=tokens, positions=positions)

    def warm_up(self) -> None:
        """Blank inputs name no sequence, so they write to no page."""
        stages = [*self._forwards.values(), *(s for each in self._samplers for s in each.stages)]
        is_quiet = self._config.parallel_config.rank != 0
        for stage in tqdm(stages, "Compiling for tpu", disable=is_quiet):
            stage(*stage.blanks())
            devices.synchronize()

    def update(self, step: Any) -> None:
        """Take in what the scheduler has changed. A preempted request returns as a new one."""
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            params = new.sampling_params
            self._requests[new.req_id] = Request(
                list(new.prefill_token_ids),
                new.prompt_len,
                params,
                self._seeds.getrandbits(64) if params.seed is None else params.seed,
                list(new.block_ids[0]),
                new.num_computed_tokens,
            )
        old = step.scheduled_cached_reqs
        for name, computed, pages in zip(
            old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
        ):
            self._requests[name].computed = computed
            self._requests[name].pages += pages[0] if pages else []

    def _replays(self, counts: dict[str, int]) -> Iterator[tuple[int, list[_Span]]]:
        """Yield the bucket and the spans of each. A request may read pages of an earlier one."""
        waiting = [
            (name, start := self._requests[name].computed, start + count)
            for name, count in reversed(counts.items())
        ]
        left = sum(counts.values())
        while left:
            bucket = min(
                (size for size in self._forwards if 0 <= size - left <= self._sizes.most_padding),
                default=max(size for size in self._forwards if size <= left),
            )
            spans, place = [], 0
            while waiting and place < bucket:
                name, start, end = waiting.pop()
                spans.append(_Span(name, start, taken := min(end, start + bucket - place), place))
                waiting += [(name, taken, end)] * (taken < end)
                place += taken - start
            left -= place
            yield bucket, spans

    def _run_model(self, bucket: int, spans: list[_Span]) -> None:
        inputs = tokens, positions, table, lengths, offsets = self._forwards[bucket].blanks()
        for row, span in enumerate(spans):
            request, end = self._requests[span.name], span.place + span.end - span.start
            tokens[span.place : end] = request.tokens[span.start : span.end]
            positions[span.place : end] = range(span.start, span.end)
            pages = request.pages[: table.shape[1]]
            table[row, : len(pages)], lengths[row], offsets[row + 1 :] = pages, span.end, end
        self._forwards[bucket](*inputs)

    def _in_batches(self, items: Sequence[Any]) -> Iterator[tuple[Sampler, Sequence[Any]]]:
        for start in range(0, len(items), most := self._samplers[-1].rows):
            some = items[start : start + most]
            yield next(each for each in self._samplers if each.rows >= len(some)), some

    def _score_prompt(self, span: _Span, output: Any) -> None:
        """A request that is resumed within its answer has been given these scores already."""
        request = self._requests[span.name]
        if request.params.prompt_logprobs is None or len(request.tokens) > request.prompt_length:
            return
        first = max(span.start, request.params.prompt_logprob_start or 0)
        for sampler, some in self._in_batches(
            range(first, min(span.end, request.prompt_length - 1))
        ):
            places = [span.place + position - span.start for position in some]
            following = [request.tokens[position + 1] for position in some]
            request.prompt_scores.append(sampler.scores_of_prompt(places, following))
        if span.end == request.prompt_length and request.prompt_scores:
            tensors = map(torch.from_numpy, _joined(request.prompt_scores))
            output.prompt_logprobs_dict[span.name] = LogprobsTensors(*tensors)
            request.prompt_scores.clear()

    def run(self, counts: dict[str, int], grammars: dict[str, np.ndarray]) -> Any:
        """Compute so many new tokens of each request, and sample for those that reach their end."""
        wants_scores = any(self._requests[name].params.num_logprobs is not None for name in counts)
        output, scores = ModelRunnerOutput([]), []
        for bucket, spans in self._replays(counts):
            self._run_model(bucket, spans)
            for span in spans:
                self._score_prompt(span, output)
            ended = [span for span in spans if span.end == len(self._requests[span.name].tokens)]
            for sampler, some in self._in_batches(ended):
                requests = [self._requests[span.name] for span in some]
                for span, request in zip(some, requests, strict=True):
                    request.grammar = grammars.get(span.name)
                tokens = sampler.sample([s.place + s.end - s.start - 1 for s in some], requests)
                scores += [sampler.scores_of_samples(requests)] if wants_scores else []
                for span, request, token in zip(some, requests, tokens, strict=True):
                    request.tokens.append(token)
                    output.req_ids.append(span.name)
                    output.sampled_token_ids.append([token])
        # The rows of the scores are those of the first requests, so those with no token come last.
        unfinished = counts.keys() - output.req_ids
        output.req_ids += unfinished
        output.sampled_token_ids += [[] for _ in unfinished]
        output.logprobs = LogprobsLists(*_joined(scores)) if scores else None
        return output
