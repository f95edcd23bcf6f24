"""Capturing decoders: attention, CRFs, CTC, transducers and beam search."""

import heapq
import itertools

import pytest
import torch
import torch.nn.functional as F
from conftest import frames, words
from torch import nn

START, END = 1, 2


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder, self.cell = nn.Embedding(20, 8), nn.GRU(8, 8), nn.GRUCell(16, 8)
        self.query, self.key, self.score, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(8, 7)
        self.head.weight.data *= 12
        self.head.bias.data[END] += 1

    def encode(self, tokens):
        memory, h = self.encoder(self.embed(tokens))
        return memory, h[-1]

    def step(self, token, h, memory):
        weights = self.score(torch.tanh(self.query(h).unsqueeze(-2) + self.key(memory))).squeeze(-1).softmax(-1)
        h = self.cell(torch.cat([self.embed(token), weights @ memory], -1), h)
        return self.head(h).log_softmax(-1), h, weights


class Tutorial(Translator):
    def forward(self, tokens, max_length=12):
        memory, h = self.encode(tokens)
        token, h, decoded = torch.tensor([START]), h.unsqueeze(0), []
        attentions = torch.zeros(max_length, tokens.size(0))
        for di in range(max_length):
            scores, h, weights = self.step(token, h, memory)
            attentions[di] = weights.data
            _, top = scores.data.topk(1)
            if top.item() == END:
                break
            else:
                decoded.append(top.item())
            token = top.squeeze_(1).detach()
        return torch.LongTensor(decoded), attentions[: di + 1]


class ReturnsFromItsLoop(Translator):
    def forward(self, tokens):
        memory, h = self.encode(tokens)
        written, score = [START], 0.0
        while True:
            scores, h, _ = self.step(torch.tensor(written[-1]), h, memory)
            best = int(scores.argmax())
            written.append(best)
            score += float(scores[best])
            if best == END or len(written) > min(len(tokens) + 2, 9):
                return written[1:], score / len(written)


class WithElse(Translator):
    def forward(self, tokens):
        memory, h = self.encode(tokens)
        out = torch.full((int(1.5 * len(tokens)) + 1,), START, dtype=torch.long)
        for i in range(1, len(out)):
            scores, h, _ = self.step(out[i - 1], h, memory)
            scores[out[:i]] -= 1.5
            if (token := scores.argmax()) in (END, 0):
                ended = True
                break
            out[i] = token
        else:
            ended = False
        return out, ended


class BeamOfTensors(Translator):
    def forward(self, tokens, width=3):
        memory, h = self.encode(tokens)
        h, beams = h.expand(width, -1), torch.full((width, 1), START)
        totals, done = torch.tensor([0.0] + [-1e9] * (width - 1)), torch.zeros(width, dtype=torch.bool)
        for _ in range(len(tokens) + 3):
            scores, h, _ = self.step(beams[:, -1], h, memory)
            scores[done] = -1e9
            scores[done, END] = 0
            totals, flat = (totals[:, None] + scores).view(-1).topk(width)
            parents, chosen = torch.div(flat, scores.size(1), rounding_mode="floor"), flat % scores.size(1)
            beams, h = torch.cat([beams[parents], chosen[:, None]], dim=1), h.index_select(0, parents)
            done = done[parents] | (chosen == END)
            if done.all():
                break
        return beams[(totals / (beams != END).sum(1) ** 0.7).argmax()], totals


class BeamThatShrinks(Translator):
    def forward(self, tokens):
        memory, h = self.encode(tokens)
        k, step, finished, finished_scores = 3, 1, [], []
        beams, totals, h = torch.LongTensor([[START]] * k), torch.zeros(k, 1), h.repeat(k, 1)
        while True:
            scores, h, _ = self.step(beams[:, -1], h, memory)
            scores = totals.expand_as(scores) + scores
            totals, flat = scores[0].topk(k, 0, True, True) if step == 1 else scores.view(-1).topk(k, 0, True, True)
            parents, chosen = flat // 7, flat % 7
            beams = torch.cat([beams[parents], chosen.unsqueeze(1)], dim=1)
            ended = (chosen == END) | (step > len(tokens))
            for i in ended.nonzero().flatten():
                finished.append(beams[i])
                finished_scores.append(totals[i] / step)
            k -= int(ended.sum())
            if k == 0:
                break
            beams, h, totals = beams[~ended], h[parents[~ended]], totals[~ended].unsqueeze(1)
            step += 1
        return finished[torch.stack(finished_scores).argmax()]


class BeamOfLists(Translator):
    def forward(self, tokens):
        memory, h = self.encode(tokens)
        beams = [(0.0, [START], h)]
        for _ in range(len(tokens) + 1):
            candidates = []
            for total, written, h in beams:
                if written[-1] == END:
                    candidates.append((total, written, h))
                    continue
                scores, h, _ = self.step(torch.tensor(written[-1]), h, memory)
                for score, token in zip(*scores.topk(2), strict=True):
                    candidates.append((total + score.item(), written + [token.item()], h))
            beams = sorted(candidates, key=lambda beam: beam[0], reverse=True)[:2]
            if all(written[-1] == END for _, written, _ in beams):
                break
        return torch.tensor(max(beams, key=lambda beam: beam[0] / len(beam[1]))[1])


class Hypothesis:
    def __init__(self, written, total, h):
        self.written, self.total, self.h = written, total, h
        self.has_ended = written[-1] == END or len(self) > 3

    def __len__(self):
        return len(self.written)

    @property
    def score(self):
        return self.total / len(self.written)

    def __lt__(self, other):
        return self.score < other.score


class BeamOfObjects(Translator):
    def forward(self, tokens):
        memory, h = self.encode(tokens)
        live, done = [Hypothesis([START], 0.0, h)], []
        while live:
            candidates = []
            for old in live:
                scores, h, _ = self.step(torch.tensor(old.written[-1]), old.h, memory)
                best = scores.topk(2).indices.tolist()
                candidates.extend(Hypothesis([*old.written, k], old.total + scores[k].item(), h) for k in best)
            live = []
            for one in heapq.nlargest(2, candidates):
                (done if one.has_ended else live).append(one)
        return torch.tensor(max(done).written)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(20, 8), nn.Linear(8, 24), nn.Linear(8, 20)

    def forward(self, tokens):
        written, new, past = tokens, tokens, None
        for _ in range(5):
            q, k, v = self.qkv(self.embed(new)[None]).chunk(3, -1)
            past = (k, v) if past is None else (torch.cat([past[0], k], 1), torch.cat([past[1], v], 1))
            new = self.head(F.scaled_dot_product_attention(q, *past, is_causal=len(new) > 1)[:, -1]).argmax(-1)
            written = torch.cat([written, new])
            if new.item() % 5 == 0:
                break
        return written


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 7)
        self.core = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
        self.register_buffer("positions", torch.randn(64, 8))

    def forward(self, tokens):
        memory = self.core.encoder(self.embed(tokens[None]) + self.positions[: len(tokens)])
        ys = torch.ones(1, 1).fill_(START).type_as(tokens)
        for _ in range(len(tokens)):
            mask = nn.Transformer.generate_square_subsequent_mask(ys.size(1))
            out = self.core.decoder(self.embed(ys) + self.positions[: ys.size(1)], memory, tgt_mask=mask)
            _, word = torch.max(self.head(out[:, -1]), dim=1)
            ys = torch.cat([ys, torch.ones(1, 1).type_as(tokens).fill_(word.item())], dim=1)
            if word == END:
                break
        return ys


class LocationAware(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.location, self.cell = (
            nn.Embedding(20, 8),
            nn.Conv1d(2, 8, 3, padding="same"),
            nn.LSTMCell(8, 8),
        )
        self.gate, self.mix = nn.Linear(8, 1), nn.MultiheadAttention(8, 2)

    def start(self, memory):
        self.weights, self.total = memory.new_zeros(1, len(memory)), memory.data.new(1, len(memory)).zero_()
        self.state = memory.new_zeros(1, 8), memory.new_zeros(1, 8)

    def forward(self, tokens):
        memory = self.embed(tokens)
        self.start(memory)
        mels, alignments = [], []
        while True:
            seen = self.location(torch.stack((self.weights, self.total), dim=1)).transpose(1, 2)
            energies = torch.tanh(seen + memory + self.state[0]).sum(-1)
            energies.data.masked_fill_(tokens == 4, -30.0)
            self.weights = F.softmax(energies, dim=1)
            self.total += self.weights
            self.state = self.cell(torch.bmm(self.weights.unsqueeze(1), memory[None]).squeeze(1), self.state)
            mels += [self.mix(self.state[0], memory, memory, key_padding_mask=tokens == 0)[0]]
            alignments += [self.weights]
            if torch.sigmoid(self.gate(self.state[1] * 9)) > 0.6 or len(mels) == 7:
                break
        return torch.stack(mels).transpose(0, 1).contiguous(), torch.cat(alignments)


DECODERS = (
    Tutorial,
    ReturnsFromItsLoop,
    WithElse,
    BeamOfTensors,
    BeamThatShrinks,
    BeamOfLists,
    Transformer,
    LocationAware,
)
DECODERS += BeamOfObjects, Cached


@pytest.mark.parametrize("make", DECODERS)
def test_attention_decoders(captures, make):
    captures(make(), words((6, 1, 9, 3, 4, 5)), gpu=make in (Tutorial, BeamOfTensors))


class Crf(nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions, self.first = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6))


class ViterbiWithLists(Crf):
    def forward(self, x):
        score, history = self.first + x[0], []
        for i in range(1, x.size(0)):
            score, indices = (score.unsqueeze(1) + self.transitions + x[i]).max(dim=0)
            history.append(indices)
        path = [score.argmax().item()]
        for pointers in reversed(history):
            path.append(pointers[path[-1]].item())
        path.reverse()
        return score.max(), path


class ViterbiByTag(Crf):
    def forward(self, x):
        backpointers, forward_var = [], torch.full((1, 6), -10000.0)
        forward_var[0][0] = 0
        for feat in x:
            pointers, variables = [], []
            for tag in range(6):
                candidates = forward_var + self.transitions[tag]
                best = torch.max(candidates, 1)[1].item()
                pointers.append(best)
                variables.append(candidates[0][best].view(1))
            forward_var = (torch.cat(variables) + feat).view(1, -1)
            backpointers.append(pointers)
        best = forward_var.argmax().item()
        path = [best]
        for pointers in reversed(backpointers):
            best = pointers[best]
            path.append(best)
        start = path.pop()
        assert start == 0
        return torch.tensor(path[::-1])


class ViterbiWithTables(Crf):
    def forward(self, x):
        steps, tags = x.shape
        table, pointers = torch.zeros(steps, tags), torch.zeros(steps, tags, dtype=torch.long)
        table[0] = x[0] + self.first
        for t in range(1, steps):
            table[t], pointers[t] = torch.max(table[t - 1, :, None] + self.transitions, 0)
            table[t] += x[t]
        path = torch.zeros(steps, dtype=torch.long)
        path[-1] = table[-1].argmax()
        for t in range(steps - 2, -1, -1):
            path[t] = pointers[t + 1, path[t + 1]]
        return path


class Marginals(Crf):
    def forward(self, x):
        alphas, betas = [self.first + x[0]], [torch.zeros(6)]
        for emission in x[1:]:
            alphas.append(torch.logsumexp(alphas[-1][:, None] + self.transitions, 0) + emission)
        for emission in x[1:].flip(0):
            betas.insert(0, (self.transitions + emission + betas[0]).logsumexp(1))
        return (torch.stack(alphas) + torch.stack(betas) - alphas[-1].logsumexp(0)).exp()


class Transducer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.embed, self.predictor = nn.LSTM(6, 8), nn.Embedding(5, 8), nn.LSTM(8, 8)
        self.joint = nn.Linear(8, 5)
        self.joint.weight.data *= 9
        self.joint.bias.data[0] += 0.7

    def predict(self, token, state):
        return self.predictor(self.embed(torch.tensor([[token]])), state)


class NestedTransducer(Transducer):
    def forward(self, x):
        encoded, (out, state), hypothesis, times = self.encoder(x)[0], self.predict(0, None), [], []
        for t in range(encoded.size(0)):
            for _ in range(3):
                token = self.joint(torch.tanh(encoded[t] + out[0, 0])).argmax(-1).item()
                if token == 0:
                    break
                hypothesis.append(token)
                times.append(t)
                out, state = self.predict(token, state)
        return torch.tensor(hypothesis, dtype=torch.long), torch.tensor(times, dtype=torch.int32)


class FlatTransducer(Transducer):
    def forward(self, x):
        encoded, state, last, t, emitted, tokens = self.encoder(x)[0], None, None, 0, 0, []
        while t < len(encoded):
            out, new_state = self.predict(0 if last is None else last, state)
            token = self.joint(torch.tanh(encoded[t] + out.squeeze())).argmax()
            if token != 0 and emitted < 2:
                tokens.append(token)
                last, state, emitted = int(token), new_state, emitted + 1
            else:
                t, emitted = t + 1, 0
        return torch.stack(tokens) if tokens else torch.zeros(0, dtype=torch.long)


def test_a_state_stays_none_until_the_first_token(captures):
    module = FlatTransducer().eval()
    examples = [{"x": 3 * torch.randn(4, 6)} for _ in range(40)]
    # The first frame decides whether the predictor runs twice with no state.
    waits = [one for one in examples if len(module(one["x"][:1])) == 0 and len(module(**one)) > 0]
    assert waits
    captures(module, [examples[0], *waits[:2]])


@pytest.mark.parametrize(
    "make", [ViterbiWithLists, ViterbiByTag, ViterbiWithTables, Marginals, NestedTransducer, FlatTransducer]
)
def test_crfs_and_transducers(captures, make):
    captures(make(), frames(), gpu=make in (ViterbiWithLists, NestedTransducer))


def ctc_by_loop(x):
    previous, labels = None, []
    for label in x.argmax(-1).tolist():
        if label != previous and label != 0:
            labels.append(label)
        previous = label
    return labels


def ctc_by_masks(x):
    labels = torch.unique_consecutive(x.argmax(-1))
    return labels[labels != 0]


def ctc_by_comprehension(x):
    best = x.argmax(-1)
    return torch.tensor([int(p) for i, p in enumerate(best) if p > 0 and not (i > 0 and p == best[i - 1])]).long()


def ctc_by_groups(x):
    return [label for label, _ in itertools.groupby(x.argmax(-1).tolist()) if label]


@pytest.mark.parametrize("function", [ctc_by_loop, ctc_by_masks, ctc_by_comprehension, ctc_by_groups])
def test_ctc(captures, function):
    captures(function, frames(3))


def alignment(x, y):
    cost = torch.full((len(x) + 1, len(y) + 1), float("inf"))
    cost[0, 0] = 0
    for i in range(1, len(x) + 1):
        for j in range(1, len(y) + 1):
            cost[i, j] = (x[i - 1] - y[j - 1]).abs().sum() + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[-1, -1]


def test_two_ragged_axes(captures):
    examples = [{"x": torch.randn(n, 2), "y": torch.randn(m, 2)} for n, m in ((4, 4), (1, 5), (6, 2))]
    captures(alignment, examples, {"x": {0: "time"}, "y": {0: "other"}})
