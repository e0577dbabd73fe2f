"""The mistakes that the command answers with one line."""


class UsageError(Exception):
    """The command was given something it cannot use. An error in the model's code is not one."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("fp8inductor: ")
