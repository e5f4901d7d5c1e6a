"""The chat templates that a file or a user may give by name alone. The names are llama.cpp's."""


def _turns(start: str, joint: str, end: str) -> str:
    """Write a template in which every turn is its role and its text between the same markers."""
    return (
        "{% for message in messages %}"
        f"{{{{ {start!r} ~ message.role ~ {joint!r} ~ message.content ~ {end!r} }}}}"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {start + 'assistant' + joint!r} }}}}{{% endif %}}"
    )


def _instructions(opening: str, closing: str, answer: str) -> str:
    """Write an early template of Mistral's, which puts a system message inside the next instruction."""
    return (
        "{{ bos_token }}{% for message in messages %}"
        f"{{% if loop.first or loop.previtem.role == 'assistant' %}}{{{{ {opening!r} }}}}{{% endif %}}"
        "{% if message.role == 'system' %}{{ message.content ~ '\\n\\n' }}"
        f"{{% elif message.role == 'user' %}}{{{{ message.content ~ {closing!r} }}}}"
        f"{{% else %}}{{{{ {answer} ~ '</s>' }}}}{{% endif %}}"
        "{% endfor %}"
    )


def _mistral_v7(space: str) -> str:
    return (
        "{{ bos_token }}{% for message in messages %}"
        f"{{% set text = {space!r} ~ message.content %}}"
        "{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ text }}[/SYSTEM_PROMPT]"
        "{% elif message.role == 'user' %}[INST]{{ text }}[/INST]"
        "{% else %}{{ text }}</s>{% endif %}"
        "{% endfor %}"
    )


# Gemma has no system role, so a system message opens the user's turn.
_GEMMA = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "{{ '<start_of_turn>' ~ ('model' if message.role == 'assistant' else 'user') ~ '\\n' }}{% endif %}"
    "{{ message.content | trim }}{{ '\\n\\n' if message.role == 'system' else '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)

NAMED_TEMPLATES = {
    "chatml": _turns("<|im_start|>", "\n", "<|im_end|>\n"),
    "llama3": "{{ bos_token }}" + _turns("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),
    "phi3": _turns("<|", "|>\n", "<|end|>\n"),
    "phi4": _turns("<|im_start|>", "<|im_sep|>", "<|im_end|>"),
    "gemma": _GEMMA,
    "mistral-v1": _instructions(" [INST] ", " [/INST]", "' ' ~ message.content"),
    "mistral-v3": _instructions("[INST] ", "[/INST]", "' ' ~ message.content.strip()"),
    "mistral-v3-tekken": _instructions("[INST]", "[/INST]", "message.content"),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
}
