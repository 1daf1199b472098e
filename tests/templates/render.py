"""Renders real chat templates with transformers, for `strata-model`'s tests to compare with.

Usage: render.py OUTPUT.json [FOLDER...]. It takes the templates of the package `trl`, and those in each folder.
"""

import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]


def tool(name: str, description: str, properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def turn(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def call(number: int, name: str, arguments: Json) -> Json:
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number: int, name: str, content: str) -> Json:
    return turn("tool", content, tool_call_id=f"call{number:05}", name=name)


TOOLS = [
    tool(
        "weather",
        'The "weather" in a <city> & its région',
        {
            "city": {"type": "string", "description": "It's a name, such as Zürich"},
            "days": {"type": "integer", "description": "How many", "minimum": 1, "default": 3},
            "unit": {"type": "string", "description": "A scale", "enum": ["°C", "°F"]},
        },
    ),
    tool(
        "edit",
        "Changes a file.\nUse it with care.",
        {
            "lines": {"type": "array", "description": "New text", "items": {"type": "string"}},
            "force": {"type": "boolean", "description": "Overwrite", "default": False},
            "limits": {"type": "object", "description": "Bounds", "properties": {"share": {"type": "number"}}},
        },
    ),
]
WEATHER = call(1, "weather", {"city": "Zürich <CH>", "days": 2})
EDIT = {"lines": ["it's <a>", 'say "hi"\n'], "force": True, "limits": {"share": 0.5, "tiny": 1e-07, "most": None}}
QUESTION = turn("user", " Is 1 < 2 in 東京?\n")
SYSTEM = turn("system", "Be brief.")
CHATS: dict[str, Json] = {
    "one turn": {"messages": [QUESTION]},
    "no thinking": {"messages": [SYSTEM, QUESTION], "enable_thinking": False},
    "reasoning": {
        "messages": [SYSTEM, QUESTION, turn("assistant", "Yes.", reasoning_content="It is."), turn("user", "Why?")],
        "enable_thinking": True,
    },
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "calls in turn": {
        "messages": [
            SYSTEM,
            QUESTION,
            turn("assistant", "", reasoning_content="Look it up.", tool_calls=[WEATHER]),
            result(1, "weather", '{"sky": "<clear>"}'),
            turn("assistant", "Clear."),
            turn("user", "Note that."),
            turn("assistant", "", tool_calls=[call(2, "edit", EDIT)]),
            result(2, "edit", "Done"),
        ],
        "tools": TOOLS,
    },
    "calls at once": {
        "messages": [
            QUESTION,
            turn("assistant", "Both.", reasoning_content="Two.", tool_calls=[WEATHER, call(2, "edit", {})]),
            result(1, "weather", "Rain"),
            result(2, "edit", "Failed"),
        ],
        "tools": TOOLS,
    },
}


def render(source: str, chat: Json) -> str | None:
    """The prompt, or None if transformers cannot render this chat with this template."""
    variables = {key: value for key, value in chat.items() if key != "messages"}
    ends = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    try:
        texts, _ = render_jinja_template(
            [chat["messages"]], chat_template=source, add_generation_prompt=True, **ends, **variables
        )
    except Exception:  # noqa: BLE001
        return None
    return texts[0]


def main(output: str, *folders: str) -> None:
    trl = importlib.metadata.distribution("trl").locate_file("trl")
    files = [file for folder in [trl, *folders] for file in sorted(Path(str(folder)).rglob("*.jinja"))]
    sources = {file.name: file.read_text(encoding="utf-8") for file in files}
    templates = [
        {"name": name, "source": source, "expected": {case: render(source, chat) for case, chat in CHATS.items()}}
        for name, source in sources.items()
    ]
    Path(output).write_text(json.dumps({"chats": CHATS, "templates": templates}), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
