"""The tokens that are known by their spelling, because files often fail to say what they are.

The ends are those of llama.cpp. A marker counts as a control token, whatever type its file gives it: it is
never split, never shown in an answer, and never taken from the text of a message.
"""

# Many files name only the base model's end token, though the model ends its turn with one of these.
TURN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
)
# These end a text. Those from <|fim_pad|> on end a file of code.
TEXT_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<eos>",
    "[EOS]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
    "<|plamo:file_separator|>",
)
_TURN_STARTS = (
    "<|im_start|>",
    "<|im_sep|>",
    "<start_of_turn>",
    "<|turn>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|start_of_role|>",
    "<|end_of_role|>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<\uff5cUser\uff5c>",
    "<\uff5cAssistant\uff5c>",
    "[INST]",
    "[/INST]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
)
# A prompt to fill in the middle of some code is made with these.
_INFILL = (
    *(f"<|fim_{part}|>" for part in ("prefix", "middle", "suffix")),
    *(f"<|code_{part}|>" for part in ("prefix", "middle", "suffix")),
    *(f"<|{part}|>" for part in ("prefix", "middle", "suffix")),
    *(f"<fim{joint}{part}>" for joint in "-_" for part in ("prefix", "middle", "suffix")),
    *(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),
    *(f"{space}<{part}>" for space in ("", "\u2581") for part in ("PRE", "MID", "SUF")),
)
MARKERS = frozenset((*TURN_ENDS, *TEXT_ENDS, *_TURN_STARTS, *_INFILL))
