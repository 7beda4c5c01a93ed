"""A classifier as one traceable module over padded token ids. transformers supplies the encoder's forward pass."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from fewshot.classifier.state import ClassifierState
from fewshot.classifier.windows import MIN_SENTENCE_END_GAP, Windows, get_window_stride
from fewshot.encoders.packed import PackedEncoder
from fewshot.encoders.state_dict_adapter import convert_to_transformers


class PaddedClassifier(nn.Module):
    """Token ids past the vocabulary are the method's soft tokens, in order."""

    def __init__(self, state: ClassifierState, threshold: float) -> None:
        super().__init__()
        self.method = method = state.model.method
        self.transformer = convert_to_transformers(method.encoder, pad_token_id=1)  # unused with `inputs_embeds`
        if isinstance(method.encoder, PackedEncoder):  # SDPA would export with a NaN check in every layer
            self.transformer.set_attn_implementation("eager")
        self.scorer, self.threshold = state.scorer, threshold
        self.inverse_temperature = state.calibration.inverse_temperature
        soft_tokens = [] if method.soft_tokens is None else [method.soft_tokens]
        words = method.encoder.embed_tokens(torch.arange(len(method.encoder.word_embeddings)))
        self.embeddings = nn.Buffer(torch.cat([words, *soft_tokens]))
        tokenizer, token_ids = method.backbone.tokenizer, torch.arange(len(self.embeddings))
        padding = 0, len(token_ids) - len(tokenizer.readability_weights)
        self.readability_weights = nn.Buffer(pad(torch.from_numpy(tokenizer.readability_weights), padding))
        self.sentence_ends = nn.Buffer(pad(torch.from_numpy(tokenizer.sentence_end_mask).long(), padding))
        self.is_reserved = nn.Buffer(torch.isin(token_ids, torch.tensor(list(tokenizer.reserved_ids))))
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """[texts, L] each, padded on the right -> probabilities [texts, N] and in_scope [texts]."""
        input_ids, attention_mask = self._drop_reserved_tokens(input_ids, attention_mask)
        lengths, body_mask = attention_mask.sum(1), self._get_body_mask(attention_mask)
        if self.method.max_tokens > self.method.config.max_length:
            windows = self._encode_windows(input_ids, lengths[:, None], body_mask)
            vectors = windows.average(input_ids.shape[0], self.scorer.boilerplate, self.scorer.window_attention)
        else:
            vectors = self._encode_padded(input_ids, attention_mask)
        logits, scope_scores = self.scorer(self.method, vectors)
        is_readable = (self.readability_weights[input_ids] * body_mask).sum(1) >= 0
        in_scope = (scope_scores >= self.threshold) & is_readable & body_mask.any(1)
        return (self.inverse_temperature * logits).softmax(-1), in_scope

    def _get_body_mask(self, attention_mask: Tensor) -> Tensor:
        """[texts, L], false for special tokens, the prompt, the template and padding."""
        positions, (prefix_length, suffix_length) = torch.arange(attention_mask.shape[1]), self.method.affix_lengths
        return (positions >= prefix_length) & (positions < attention_mask.sum(1, keepdim=True) - suffix_length)

    def _drop_reserved_tokens(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """A Unigram vocabulary yields "<mask>" for that literal text. `Tokenizer` drops such tokens too."""
        is_kept = attention_mask * ~(self.is_reserved[input_ids] & self._get_body_mask(attention_mask))
        new_positions = (is_kept.cumsum(1) - 1).clamp(min=0)
        kept_ids = torch.zeros_like(input_ids).scatter_add(1, new_positions, input_ids * is_kept)
        return kept_ids, (torch.arange(input_ids.shape[1]) < is_kept.sum(1, keepdim=True)).long()

    def _encode_padded(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.transformer(inputs_embeds=embedding(input_ids, self.embeddings), attention_mask=attention_mask)
        return self.method.pool_padded(output.last_hidden_state, attention_mask.sum(1))

    def _find_sentences(self, input_ids: Tensor, body_mask: Tensor) -> Tensor:
        """`split_sentences` as tensor operations: [texts, L], a sentence's length at its first token and else 0."""
        positions, gap = torch.arange(input_ids.shape[1]), MIN_SENTENCE_END_GAP
        is_end = self.sentence_ends[input_ids] * body_mask
        end_counts = is_end.cumsum(1)
        is_boundary = (is_end == 1) & (end_counts - pad(end_counts, (gap + 1, 0))[:, : -gap - 1] == 1)
        follows_boundary = pad(is_boundary.long(), (1, 0))[:, :-1].bool()
        is_start = body_mask & (follows_boundary | (positions == self.method.affix_lengths[0]))

        def sum_by_segment(is_first: Tensor, values: Tensor) -> Tensor:
            segment_ids = is_first.long().cumsum(1)
            return pad(torch.zeros_like(values), (0, 1)).scatter_add(1, segment_ids, values).gather(1, segment_ids)

        offsets = positions - sum_by_segment(is_start, positions * is_start)
        is_start = body_mask & (offsets % get_window_stride(self.method) == 0)
        return sum_by_segment(is_start, body_mask.long()) * is_start

    def _encode_windows(self, input_ids: Tensor, lengths: Tensor, body_mask: Tensor) -> Windows:
        """`split_windows` as tensor operations. A short text is one window. `lengths` is [texts, 1]."""
        max_length, (prefix_length, suffix_length) = self.method.config.max_length, self.method.affix_lengths
        sentence_lengths = self._find_sentences(input_ids, body_mask) * (lengths > max_length)
        # Column 0 is a text's beginning, and column 1 + p is the sentence at position p.
        token_counts = torch.cat([lengths.clamp(max=max_length) - prefix_length - suffix_length, sentence_lengths], 1)
        text_indices, columns = pad(sentence_lengths, (1, 0), value=1).nonzero().unbind(1)
        torch._check(text_indices.shape[0] > 1)  # lets the tracer rule out broadcasting; the graph does not check it
        token_counts, lengths = token_counts[text_indices, columns], lengths[text_indices]
        offsets = (columns[:, None] - 1 - prefix_length).clamp(min=0)
        ends = prefix_length + token_counts[:, None] + suffix_length
        positions = torch.arange(torch.sym_min(input_ids.shape[1], max_length))
        shifts = torch.where(positions < ends - suffix_length, offsets * (positions >= prefix_length), lengths - ends)
        window_ids = input_ids[text_indices[:, None], (positions + shifts).minimum(lengths - 1)]
        vectors = self._encode_padded(window_ids, (positions < ends).long())
        return Windows(vectors, token_counts.clamp(min=1).float(), torch.zeros_like(text_indices), text_indices)
