"""Small chat templates in the styles of published ones, with what each should teach, and random conversations."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ssmjax.data.chat import with_chat_format
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from tests.support import story

TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object", "properties": {}}}}]
WORDS = ["the", "cat", "sat", "on", "a", "mat.", "Yes", "café", "雨", "12", "(so)", "x\ny", '"it"', "user", "assistant"]

ASK = r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
TURNS = r"{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
WITHOUT_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if system else messages) %}"
)
QWEN_3 = (
    "{% set found = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set found.question = loop.index %}{% endif %}{% endfor %}"
    r"{% if tools %}{{ '<|im_start|>system\n<tools>' }}{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    r"{{ '</tools><|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    r"{{ '<|im_start|>user\n<tool_response>' + m.content + '</tool_response>' }}"
    r"{% else %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' and loop.index > found.question and (loop.last or m.reasoning_content) %}"
    r"{{ '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}{% endif %}{{ m.content }}"
    r"""{% for call in m.tool_calls or [] %}{{ '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}"""
    "{{ call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}"
    r"{{ '}\n</tool_call>' }}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
) + ASK


def qwen_3_reply(turn):
    calls = [json.dumps(as_object(call["function"]), ensure_ascii=False) for call in turn.get("tool_calls", [])]
    written = "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return f"<think>\n{turn.get('reasoning_content', '')}\n</think>\n\n{turn['content'] or ''}{written}<|im_end|>"


def as_object(function):
    arguments = function["arguments"]
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}


class Family(NamedTuple):
    template: str
    end: str  # the tokenizer's end token
    learned: Callable[[dict], str]  # of an assistant's turn
    has_pieces: bool = False  # a tokenizer like SentencePiece's, where the others' are byte-level
    features: tuple[str, ...] = ()
    like_transformers: bool = True  # whether a rendering by transformers holds all that the model has to write


FAMILIES = {
    "chatml": Family(TURNS + ASK, "<|im_end|>", lambda turn: turn["content"] + "<|im_end|>"),
    "llama 2": Family(
        WITHOUT_SYSTEM + "{% if m.role == 'user' %}{{ bos_token + '[INST] ' }}"
        r"{{ '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if system and loop.first }}{{ m.content | trim + ' [/INST]' }}"
        "{% else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}",
        "</s>",
        lambda turn: f" {turn['content'].strip()} </s>",
        has_pieces=True,
    ),
    "llama 3": Family(
        r"{{ bos_token }}{% for m in messages %}{{ '<|head|>' + m.role + '<|body|>\n\n' + m.content | trim }}"
        r"<|eot|>{% endfor %}{{ '<|head|>assistant<|body|>\n\n' if add_generation_prompt }}",
        "<|eot|>",
        lambda turn: turn["content"].strip() + "<|eot|>",
    ),
    "mistral": Family(  # the system text moves to the last message, if that is the user's
        "{{ bos_token }}" + WITHOUT_SYSTEM + "{% if m.role == 'user' %}{{ '[INST] ' }}"
        r"{{ system + '\n\n' if system and loop.last }}{{ m.content + '[/INST]' }}"
        "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}",
        "</s>",
        lambda turn: f" {turn['content'].strip()}</s>",
        has_pieces=True,
        like_transformers=False,
    ),
    "gemma": Family(
        "{{ bos_token }}" + WITHOUT_SYSTEM + r"{{ '<turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}"
        r"{{ system + '\n\n' if system and loop.first }}{{ m.content | trim + '</turn>\n' }}{% endfor %}"
        r"{{ '<turn>model\n' if add_generation_prompt }}",
        "</s>",
        lambda turn: turn["content"].strip() + "</turn>",
        has_pieces=True,
    ),
    "zephyr": Family(
        r"{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}"
        r"{{ '<|assistant|>\n' if add_generation_prompt }}",
        "</s>",
        lambda turn: turn["content"] + "</s>",
        has_pieces=True,
    ),
    "qwen 3 with reasoning": Family(QWEN_3, "<|im_end|>", qwen_3_reply, features=("reasoning",)),
    "qwen 3 with tools": Family(QWEN_3, "<|im_end|>", qwen_3_reply, features=("reasoning", "tools")),
    "generation tags": Family(
        r"{% for m in messages %}{{ m.role + ':\n' }}{% generation %}{{ m.content | trim + eos_token }}"
        r"{% endgeneration %}.{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}",
        "</s>",
        lambda turn: turn["content"].strip() + "</s>",
    ),
    "late end": Family(
        TURNS + ASK + "{{ eos_token if not add_generation_prompt }}",
        "</s>",
        lambda turn: turn["content"] + "<|im_end|>",
    ),
    "r1": Family(  # no turn keeps its reasoning, and the prompt opens it
        TURNS.replace("m.content", "m.content.split('</think>')[-1]") + ASK.replace(r"t\n", r"t\n<think>\n"),
        "<|im_end|>",
        lambda turn: turn["content"].removeprefix("<think>\n") + "<|im_end|>",
        features=("inline reasoning",),
        like_transformers=False,
    ),
    "glm": Family(  # a reply ends with the next speaker's marker
        r"{% for m in messages %}{{ ('<|eot|>' if m.role == 'user' else '<|head|>') + '\n' + m.content }}{% endfor %}"
        "{{ '<|head|>' if add_generation_prompt }}",
        "<|eot|>",
        lambda turn: f"\n{turn['content']}<|eot|>",
        like_transformers=False,
    ),
}
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "<turn>", "</turn>"]
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


@functools.cache
def definition(has_pieces=False, are_special=True):
    inner = tokenizers.Tokenizer(models.BPE())
    if has_pieces:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), *"\né雨"]
    else:
        words = pre_tokenizers.Split(tokenizers.Regex(r"\s*\n+| ?\w+| ?[^\s\w]+|\s+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, max_token_length=5, show_progress=False)
    inner.train_from_iterator([story(900), "a\n\n" * 99], trainer)
    inner.add_tokens([tokenizers.AddedToken(it, special=are_special, normalized=False) for it in SPECIAL])
    inner.add_tokens([tokenizers.AddedToken(it, normalized=False) for it in NOT_SPECIAL])
    return inner.to_str()


def chat_tokenizer(template, end="<|im_end|>", has_pieces=False, are_special=True):
    """As a run that learns to chat has it."""
    tokenizer = SubwordTokenizer("small", definition(has_pieces, are_special))
    tokenizer.end_of_text = tokenizer.encode_each([end], reads_specials=True)[0][0]
    tokenizer.chat_template = ChatTemplate(template, {"bos_token": "<s>", "eos_token": end})
    return with_chat_format(tokenizer)


def random_record(random, features=()):
    def text():
        return " ".join(random.choices(WORDS, k=random.randint(1, 5)))

    def reply(content):
        turn = {"role": "assistant", "content": content}
        if "reasoning" in features and random.random() < 0.6:
            turn["reasoning_content"] = text()
        if "inline reasoning" in features:
            turn["content"] = f"<think>\n{text()}\n</think>\n\n{content}"
        return turn | ({"weight": 0} if random.random() < 0.2 else {})

    turns = [{"role": "system", "content": text()}] if random.random() < 0.5 else []
    for _ in range(random.randint(1, 3)):
        turns.append({"role": "user", "content": random.choice(["", " ", "\n"]) + text()})
        if "tools" in features and random.random() < 0.7:
            arguments = [{"what": text()} for _ in range(random.randint(1, 2))]
            arguments = [random.choice([it, json.dumps(it, ensure_ascii=False)]) for it in arguments]
            calls = [{"type": "function", "function": {"name": "count", "arguments": it}} for it in arguments]
            turns.append(reply(random.choice([None, text()])) | {"tool_calls": calls})
            turns += [{"role": "tool", "content": text()} for _ in calls]
        turns.append(reply(text() + random.choice(["", " ", "\n"])))
    turns += [{"role": "user", "content": text()}] * (random.random() < 0.2)
    return {"messages": turns, "tools": TOOLS if "tools" in features else None}
