"""Running a command through the ``cli`` fixture, and checking its exit status."""


def succeed(cli, *arguments):
    """Run a command that must succeed, and give its output and its messages."""
    status, out, messages = cli(*arguments)
    assert status == 0, messages
    return out, messages


def refusal(cli, *arguments):
    """Run a command that must be refused, and give its messages."""
    status, _, messages = cli(*arguments)
    assert status == 2, messages
    return messages
