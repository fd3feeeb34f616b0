"""A template that loops or fills the memory is refused, and the next conversation is rendered as usual."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from ssmjax import UserError
from ssmjax.data.tokenizers import template

LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s + n.s %}{% endfor %}"


def render(text, content="hi"):
    return template.ChatTemplate(text).render([{"role": "user", "content": content}], True, datetime(2025, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LOOP, "ran for over"),
        ("{{ 9 ** (9 ** 9) }}", "ran for over"),  # Jinja works this out while it compiles
        (DOUBLING, "too much memory"),
        ("{{ messages[0].content | center(10 ** 10) }}", "too much memory"),
    ],
)
def test_it_is_refused(monkeypatch, text, cause):
    if cause == "ran for over":
        monkeypatch.setattr(template, "_SECONDS", 0.3)
    with pytest.raises(UserError, match=f"chat template failed.*{cause}.*Correct"):
        render(text)
    assert render("{{ messages[0].content }} {{ strftime_now('%Y') }}", "é\n\ud800") == "é\n\ud800 2025"


def test_a_slow_conversation_holds_up_no_other(monkeypatch):
    text = "{% if messages[0].content == 'loop' %}" + LOOP + "{% endif %}done"
    taken, take = [], template._take_process
    monkeypatch.setattr(template, "_SECONDS", 600)
    monkeypatch.setattr(template, "_take_process", lambda: taken.append(take()) or taken[-1])
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(render, text, "loop")
        while not taken:
            os.sched_yield()
        try:
            assert render(text) == "done" and not slow.done()
        finally:
            taken[0].kill()
