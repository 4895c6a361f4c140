"""Collate functions as people write them, each with its samples."""

import collections
import dataclasses
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from geometric import Batch, Data
from PIL import Image
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate

import onemesh as om

COUNT = 11
LENGTHS = [40, 90, 7, 64, 33, 120, 51, 3, 77, 64, 45]  # two are short enough to be sent
WIDTH = 32

# By name: a function from an index to a sample, and a collate function.
KEEPS, MIXES, DRAWS = {}, {}, {}


def collates(sample, table=KEEPS):
    """Those in `KEEPS` must leave each large tensor on its rank. Those in `DRAWS` have no plain equal."""

    def add(function):
        table[function.__name__] = sample, function
        return function

    return add


def values(index, *shape):
    return (torch.arange(np.prod(shape), dtype=torch.float32) + index).sin().view(shape)


def tokens(index):
    return torch.arange(index % 4 + 2) + index + 3


def image(index):
    return values(index, 3, 20, 20), index % 3


def speech(index):
    return values(index, LENGTHS[index], WIDTH), tokens(index)


def record(index):
    return {"pixels": image(index)[0], "name": f"n{index}", "tags": ["a", f"t{index}"], "score": index / 2}


def scene(index):
    target = {"boxes": values(index, index % 4, 4), "id": torch.tensor(index), "path": f"{index}.png"}
    return values(index, 3, 20 + index, 30 - index), target


def nodes_and_edges(index):
    nodes = LENGTHS[index]
    return values(index, nodes, WIDTH), torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])


def graph(index):
    return Data(*nodes_and_edges(index), y=torch.tensor([index]))


def array(index):
    return speech(index)[0].numpy(), np.int64(index)


def text(index):
    return {"input_ids": tokens(index).tolist(), "attention_mask": [1] * len(tokens(index))}


Pair = collections.namedtuple("Pair", "audio text")


@dataclasses.dataclass
class Utterance:
    audio: torch.Tensor
    name: object


class Tagged(torch.Tensor):
    pass


KEEPS["default"] = image, default_collate
KEEPS["default_of_records"] = record, default_collate
KEEPS["default_of_arrays"] = lambda index: Pair(image(index)[0].numpy(), np.float32(index)), default_collate
KEEPS["as_they_are"] = scene, list
if Batch is not None:
    KEEPS["geometric"] = graph, Batch.from_data_list


@collates(image)
def stacks(samples):
    images, labels = zip(*samples, strict=True)
    return (torch.stack(images) - 0.5) / torch.tensor([1.0, 2, 3]).view(3, 1, 1), torch.LongTensor(labels)


@collates(record)
def pops_and_calls_the_default(samples):
    names = [sample.pop("name") for sample in samples]
    return {**default_collate(samples), "names": names}


@collates(speech)
def pads(samples):
    audio, texts = zip(*samples, strict=True)
    lengths = torch.tensor([len(one) for one in audio])
    mask = torch.arange(lengths.max())[None] < lengths[:, None]
    return pad_sequence(audio, batch_first=True), pad_sequence(texts, True, -100), lengths, mask


@collates(speech)
def pads_time_first_and_left(samples):
    return tuple(pad_sequence(field, padding_side="left") for field in zip(*samples, strict=True))


@collates(speech)
def pads_each_and_stacks(samples):
    longest = max(audio.size(0) for audio, _ in samples)
    one = [F.pad(audio.t(), (0, longest - len(audio))) for audio, _ in samples]
    other = [torch.cat([audio, torch.zeros(longest - len(audio), WIDTH)]) for audio, _ in samples]
    return torch.stack(one).unsqueeze(1), torch.cat([audio[None] for audio in other])


@collates(speech)
def pads_into_zeros(samples):
    longest = max(len(audio) for audio, _ in samples)
    padded, ids = torch.zeros(len(samples), longest, WIDTH), torch.full((len(samples), 5), -1)
    mask = torch.zeros(len(samples), longest, dtype=torch.bool)
    for row, (audio, text) in enumerate(samples):
        padded[row, : len(audio)] = audio
        ids[row, : len(text)] = text
        mask[row, : len(audio)] = True
    return padded, ids, mask


@collates(speech)
def pads_into_zeros_time_first(samples):
    padded = torch.zeros(max(len(audio) for audio, _ in samples), len(samples), WIDTH)
    for row, (audio, _) in enumerate(samples):
        padded[: len(audio), row] = audio
    return padded


@collates(speech, MIXES)
def sorts_and_pads_as_tacotron(samples):
    lengths, order = torch.sort(torch.LongTensor([len(text) for _, text in samples]), descending=True)
    mel = torch.FloatTensor(len(samples), WIDTH, max(len(audio) for audio, _ in samples)).zero_()
    for row in range(len(order)):
        audio = samples[order[row]][0].T
        mel[row, :, : audio.size(1)] = audio
    return mel, lengths


@collates(speech)
def pads_as_fairseq(samples):
    frames = [audio for audio, _ in samples]
    padded = frames[0].new_zeros((len(frames), max(map(len, frames)), WIDTH))
    for row, audio in enumerate(frames):
        padded[row][: len(audio)].copy_(audio)
    other = frames[0].new(*padded.shape).fill_(1)
    for audio, place in zip(frames, other, strict=True):
        place[-len(audio) :] = audio
    return padded, other


@collates(lambda index: (values(index, 3, 80 + index, 100 - index), scene(index)[1]))
def pads_images_as_detr(samples):
    images, targets = zip(*samples, strict=True)
    _, height, width = map(max, zip(*(one.shape for one in images), strict=True))
    padded = torch.zeros([len(images), 3, height, width], dtype=images[0].dtype, device=images[0].device)
    mask = torch.ones((len(images), height, width), dtype=torch.bool)
    for one, place, hidden in zip(images, padded, mask, strict=True):
        place[:, : one.shape[1], : one.shape[2]].copy_(one)
        hidden[: one.shape[1], : one.shape[2]] = False
    return types.SimpleNamespace(tensors=padded, mask=mask), targets


@collates(speech)
def sorts(samples):
    samples.sort(key=lambda sample: -len(sample[0]))
    return pads(samples)


@collates(speech)
def filters(samples):
    kept = [sample for sample in samples if len(sample[0]) not in (90, 45, 51)]
    return pads(kept) if kept else None


@collates(lambda index: None if index in (0, 5) else image(index))
def drops_none(samples):
    kept = list(filter(None, samples))
    return default_collate(kept) if kept else {}


@collates(lambda index: (image(index)[0], -image(index)[0]))
def joins_two_views(samples):
    return torch.cat([torch.stack(view) for view in zip(*samples, strict=True)]), torch.arange(len(samples))


@collates(nodes_and_edges)
def joins_graphs(samples):
    sizes = torch.tensor([len(x) for x, _ in samples])
    edges = [edges + start for (_, edges), start in zip(samples, sizes.cumsum(0) - sizes, strict=True)]
    return torch.cat([x for x, _ in samples]), torch.cat(edges, 1), torch.repeat_interleave(sizes)


@collates(scene)
def lists_scenes(samples):
    return tuple(zip(*samples, strict=True))


@collates(lambda index: (image(index)[0], scene(index)[1]["boxes"]))
def numbers_boxes_as_yolo(samples):
    boxes = [torch.cat([torch.full((len(one), 1), row), one], 1) for row, (_, one) in enumerate(samples)]
    return torch.stack([pixels for pixels, _ in samples]), torch.cat(boxes)


@collates(lambda index: Utterance(speech(index)[0].bfloat16(), f"n{index}"))
def makes_a_dataclass(samples):
    return Utterance(pad_sequence([one.audio for one in samples], True), [one.name for one in samples])


@collates(image)
class MakesAnObject:
    def __init__(self, samples):
        self.images, self.labels = torch.stack([x for x, _ in samples]), [label for _, label in samples]


@collates(lambda index: f"word {index} " * (index % 3))
def tokenizes_strings(samples):
    ids = [torch.tensor([len(word) for word in line.split()], dtype=torch.int64) for line in samples]
    return torch.cat(ids), torch.tensor([0, *map(len, ids)][:-1]).cumsum(0), samples


@collates(lambda index: dict.fromkeys(("ids", "labels"), tokens(index)))
def writes_to_a_shared_tensor(samples):
    for sample in samples:
        sample["labels"][0] = -100
    return pad_sequence([sample["ids"] for sample in samples], True)


@collates(array, MIXES)
def pads_in_numpy(samples):
    longest = max(len(audio) for audio, _ in samples)
    padded = np.stack([np.pad(audio, ((0, longest - len(audio)), (0, 0))) for audio, _ in samples])
    return torch.from_numpy(padded), np.array([label for _, label in samples])


@collates(speech, MIXES)
def reads_each_sample(samples):
    return torch.tensor(np.array([audio.numpy()[:3] for audio, _ in samples])) / samples[0][0].max()


@collates(speech, MIXES)
def normalizes_and_packs(samples):
    packed = pack_sequence([(audio - audio.mean()) for audio, _ in samples], enforce_sorted=False)
    return packed, len(samples)


@collates(speech, MIXES)
def makes_a_jagged_tensor(samples):
    return torch.nested.nested_tensor([audio for audio, _ in samples], layout=torch.jagged).values()


@collates(lambda index: Image.fromarray(np.full((4, 5), index, np.uint8)), MIXES)
def converts_images(samples):
    return torch.stack([torch.from_numpy(np.array(one)) for one in samples])


@collates(lambda index: (image(index)[0].as_subclass(Tagged), torch.eye(3).to_sparse() * index), MIXES)
def keeps_odd_tensors(samples):
    return [pixels for pixels, _ in samples], torch.stack([sparse for _, sparse in samples])


def tokenizer():
    words = models.WordLevel({"pad": 0, "mask": 1, "unk": 2} | {f"w{n}": n for n in range(3, 30)}, "unk")
    names = {"pad_token": "pad", "mask_token": "mask", "unk_token": "unk"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **names)


KEEPS["with_padding"] = (
    lambda index: text(index) | {"label": index},
    transformers.DataCollatorWithPadding(tokenizer(), pad_to_multiple_of=4),
)
KEEPS["for_seq2seq"] = (
    lambda index: text(index) | {"labels": tokens(index + 1).tolist()},
    transformers.DataCollatorForSeq2Seq(tokenizer()),
)
KEEPS["with_flattening"] = text, transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
KEEPS["for_causal_models"] = tokens, transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
MIXES["default_of_mixed_types"] = (
    lambda index: (index if index % 4 else index / 8, str(index)),
    default_collate,
)
DRAWS["masks"] = text, transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5)
DRAWS["seeded_masks"] = text, transformers.DataCollatorForLanguageModeling(tokenizer(), True, seed=1)


@collates(image, DRAWS)
def mixes_up(samples):
    x, y = default_collate(samples)
    share, partner = np.random.beta(1, 1), torch.randperm(len(x))
    x[:, :, :4] = x.flip(0)[:, :, :4]
    return share * x + (1 - share) * x[partner], y, y.roll(1), share


@collates(speech, DRAWS)
def crops_and_adds_noise(samples):
    random.shuffle(samples)
    starts = [random.randrange(len(audio) - 2) for audio, _ in samples]
    x = torch.stack([audio[start : start + 3] for (audio, _), start in zip(samples, starts, strict=True)])
    return x + torch.randn_like(x) + torch.rand(len(x), 1, 1) + F.dropout(x), torch.randint(9, (len(x),))


def decode(paths):
    sizes = [int(path[1:]) for path in paths]
    boxes = [scene(size)[1]["boxes"] for size in sizes]
    return {
        "pixels": torch.stack([image(size)[0] for size in sizes]),
        "images": [image(size)[0] for size in sizes],
        "views": [torch.tensor(sizes), -torch.tensor(sizes)],
        "boxes": torch.cat(boxes),
        "object": types.SimpleNamespace(paths=tuple(paths), sizes=np.array(sizes), classes=["a", "b", "c"]),
        "weights": torch.ones(7),
    }


def decode_and_augment(paths):
    batch = decode(paths)
    return batch["pixels"] + torch.rand(len(paths), 1, 1, 1), [random.random() for _ in paths]


KEEPS["local"] = "n{}".format, om.local_map(decode)
DRAWS["local_draws"] = "n{}".format, om.local_map(decode_and_augment)
