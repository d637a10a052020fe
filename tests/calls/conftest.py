import contextlib

import pytest

from support.webhooks import Hook


@pytest.fixture
def hooks():
    with contextlib.ExitStack() as stack:
        yield lambda *answer, **options: stack.enter_context(Hook(*answer, **options))
