"""A Ray actor through which workers put questions to the driver. Imports nothing heavy."""

import asyncio
import uuid
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._questions: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[Any]] = {}

    async def ask(self, question: Any) -> Any:
        ticket = uuid.uuid4().hex
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((ticket, question))
        return await answer

    async def take(self) -> tuple[str, Any]:
        return await self._questions.get()

    async def reply(self, ticket: str, answer: Any) -> None:
        # After a restart the ticket is unknown, and Ray asks again.
        if waiting := self._answers.pop(ticket, None):
            waiting.set_result(answer)
