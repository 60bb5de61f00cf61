"""The chat templates that the tools name, written out for `chat_template_path`."""

import json
from dataclasses import dataclass

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.sources import Setting
from mnlaunch.job.secrets import holds_secret

EOS = "\0"  # in a layout, the tokenizer's end-of-sequence token

Around = tuple[str, str]  # the texts before and after a message's content


@dataclass(frozen=True)
class TurnLayout:
    """A chat template that puts fixed texts around each message. It has no place for tools, and refuses them.

    Attributes:
        system: None if it has no place for a system message.
        between: What follows the end of the assistant's turn, and is not trained.
        has_bos: Whether a conversation starts with the tokenizer's beginning-of-sequence token.
        trims: Whether the blanks around a message's content are removed.
        default_system: The system message of a conversation that has none.
    """

    system: Around | None
    user: Around
    assistant: Around
    between: str = ""
    has_bos: bool = False
    trims: bool = False
    default_system: str = ""

    def jinja(self) -> str:
        content = "message['content'] | trim" if self.trims else "message['content']"
        before_answer, after_answer = map(_expression, self.assistant)
        lines = ["{{- bos_token or '' }}"] if self.has_bos else []
        if self.default_system and self.system:
            lines += [
                "{%- if messages[0]['role'] != 'system' %}",
                f"    {{{{- {_expression(self.default_system.join(self.system))} }}}}",
                "{%- endif %}",
            ]
        lines += [
            "{%- for message in messages %}",
            "    {%- if message['role'] == 'assistant' %}",
            f"        {{{{- {before_answer} }}}}",
            f"        {{%- generation %}}{{{{- ({content}) + {after_answer} }}}}{{%- endgeneration %}}",
            f"        {{{{- {_expression(self.between)} }}}}",
        ]
        for role, around in (("user", self.user), ("system", self.system)):
            if around:
                before, after = map(_expression, around)
                lines.append(f"    {{%- elif message['role'] == '{role}' %}}")
                lines.append(f"        {{{{- {before} + ({content}) + {after} }}}}")
        lines += [
            "    {%- else %}",
            "        {{- raise_exception('This template has no place for the role ' + message['role']) }}",
            "    {%- endif %}",
            "{%- endfor %}",
            "{%- if add_generation_prompt %}",
            f"    {{{{- {before_answer} }}}}",
            "{%- endif %}",
        ]
        return "\n".join(lines) + "\n"


def _expression(text: str) -> str:
    return " + eos_token + ".join(json.dumps(part) for part in text.split(EOS))


def marked(start: str, end: str, between: str = "", *, has_bos: bool = False, trims: bool = False) -> TurnLayout:
    """The layout in which each turn opens with `start`, which holds ROLE, and closes with `end`."""
    return TurnLayout(
        system=(start.replace("ROLE", "system"), end + between),
        user=(start.replace("ROLE", "user"), end + between),
        assistant=(start.replace("ROLE", "assistant"), end),
        between=between,
        has_bos=has_bos,
        trims=trims,
    )


CHATML = marked("<|im_start|>ROLE\n", "<|im_end|>", "\n")
LLAMA3 = marked("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", has_bos=True)
PHI3 = marked("<|ROLE|>\n", "<|end|>", "\n", has_bos=True)
GEMMA = TurnLayout(
    None, ("<start_of_turn>user\n", "<end_of_turn>\n"), ("<start_of_turn>model\n", "<end_of_turn>"), "\n", has_bos=True
)
ALPACA = TurnLayout(("", "\n\n"), ("### Instruction:\n", "\n\n"), ("### Response:\n", EOS), "\n\n")

ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
ALPACA_PREAMBLE_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)


def carry_template(draft: Draft, jinja: str, at: Setting) -> bool:
    """Have the template written beside the job. Returns False, with a note, if the job cannot take one."""
    if draft.get("method") == "dpo":
        keep_models_template(draft, at, "TRL's DPO takes no other chat template")
        return False
    if holds_secret(jinja):
        draft.skip(at, "it holds a secret", "put the template in a .jinja file, and set train.chat_template_path.")
        return False
    draft.template = Setting(at.name, jinja, at.file, at.line)
    return True


def keep_models_template(draft: Draft, at: Setting, reason: str = "mnlaunch has no copy of that template") -> None:
    """Tell the user that the job renders conversations with the model's own template."""
    fix = "compare the rows that `mnlaunch data` shows. For another template, set train.chat_template_path."
    if draft.get("method") == "dpo":
        fix = "compare the rows that `mnlaunch data` shows. A model keeps the template that its SFT job set."
    draft.skip(at, f"{reason}, so the model's own is used, which may be the same", fix)
