"""A FastSpeech-like model: phonemes in, a spectrogram out, whose length differs by row.

Its loss has two terms that are means over different things, frames and phonemes. The utterances are
synthetic: each phoneme has a fixed spectrum and a usual duration.
"""

import argparse

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import onemesh as om

PHONEMES, MELS, WIDTH = 20, 80, 32


def blocks():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


class FastSpeech(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder, self.decoder = nn.Embedding(PHONEMES, WIDTH), blocks(), blocks()
        self.to_duration, self.to_mel = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, MELS)

    def forward(self, phonemes, durations=None):
        """The spectrogram, the predicted log durations, and each row's number of frames."""
        hidden = self.encoder(self.embed(phonemes), src_key_padding_mask=phonemes == 0)
        log_durations = self.to_duration(hidden).squeeze(2)
        if durations is None:
            durations = log_durations.exp().round().long().clamp(min=1) * (phonemes != 0)
        rows = [row.repeat_interleave(times, 0) for row, times in zip(hidden, durations, strict=True)]
        frames = durations.sum(1)
        hidden = self.decoder(pad_sequence(rows, True), src_key_padding_mask=om.make_pad_mask(frames))
        return self.to_mel(hidden), log_durations, frames


def utterances(count):
    spectra, usual = torch.randn(PHONEMES, MELS), torch.randint(1, 5, (PHONEMES,))
    for number in range(count):
        phonemes = torch.randint(1, PHONEMES, (int(torch.randint(3, 12, ())),))
        durations = usual[phonemes] + (torch.rand(len(phonemes)) < 0.1)
        yield f"utterance {number}", phonemes, durations, spectra[phonemes].repeat_interleave(durations, 0)


def collate(rows):
    names, *fields = zip(*rows, strict=True)
    return list(names), *(pad_sequence(field, batch_first=True) for field in fields)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

run = om.Run(seed=args.seed)
corpus = list(utterances(205))
model = run.model(FastSpeech())
opt = torch.optim.Adam(model.parameters(), lr=0.01)
data = run.loader(corpus[:200], batch_size=16, shuffle=True, collate_fn=collate)

for epoch in data.epochs(args.epochs):
    for _, phonemes, durations, target in data:
        mel, log_durations, frames = model(phonemes, durations)
        spoken, real = om.make_non_pad_mask(frames), phonemes != 0
        mel_loss = (mel - target)[spoken].abs().mean()
        duration_loss = (log_durations[real] - durations[real].log()).square().mean()
        opt.zero_grad()
        (mel_loss + 0.5 * duration_loss).backward()
        opt.step()
    run.print(f"epoch {epoch}: mel loss {mel_loss.item():.4f}, duration loss {duration_loss.item():.4f}")

model.eval()
with torch.no_grad():
    for names, phonemes, _, _ in run.loader(corpus[200:], batch_size=5, collate_fn=collate):
        mel, _, frames = model(phonemes)
        run.print(f"spectrograms {list(mel.shape)}, frames: {dict(zip(names, frames.tolist(), strict=True))}")
