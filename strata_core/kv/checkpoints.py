"""Chooses where a recurrent or sliding-window model keeps checkpoints: where a later prompt is likely to part."""

from collections.abc import Container

_PROMPT_TAIL = 8  # a template may rewrite this many of a prompt's last tokens once they have been answered
_LEAST_GAP = 64  # a recurrent model's checkpoint costs a prefill step, which fewer tokens would not repay


def checkpoint_positions(
    prompt: list[int], reused: int, shared: int, separators: Container[int], multiple: int
) -> list[int]:
    """Returns positions after `reused`, in order.

    `shared` is where the prompt parts from an earlier one, and `separators` are the tokens between messages.
    """
    end, messages = len(prompt) - _PROMPT_TAIL, [reused]
    for position in range(reused + _LEAST_GAP, end - _PROMPT_TAIL):
        if prompt[position] in separators and position - messages[-1] >= _LEAST_GAP:
            messages.append(position)
    # The first message is the system prompt with its tools, and the last is the likeliest to be edited.
    chosen = {
        end,
        *messages[1:2],
        messages[-1],
        *([shared] if reused + _LEAST_GAP <= shared <= end - _LEAST_GAP else []),
    }
    return sorted(position for position in {at // multiple * multiple for at in chosen} if position > reused)
