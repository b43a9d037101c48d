"""The parameters of /tokenize, which takes the prompt of either route. Its names are vLLM's and llama.cpp's."""

from specloom.serve.api.completions.parameters import ChatParameters
from specloom.serve.api.errors import ApiError, Json
from specloom.serve.api.parameters import Objects, Parameters
from specloom.serve.api.query import Query

_OF_CHAT = ChatParameters.model_fields.keys() - {"model"}


class TokenizeParameters(Parameters):
    prompt_name = "prompt"

    prompt: str | None = None
    content: str | None = None  # llama.cpp's name for it, where no special token is added unless asked for
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    return_token_strs: bool | None = None
    messages: Objects | None = None
    tools: Objects | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def adds_special_tokens(self) -> bool:
        """To text. A chat template writes its own."""
        given = (self.add_special_tokens, self.add_special, self.content is None)
        return next(value for value in given if value is not None)

    def query(self) -> Query:
        if sum(value is not None for value in (self.prompt, self.content, self.messages)) != 1:
            raise ApiError(400, 'the request needs either "prompt" or "messages".', "prompt")
        if self.messages is not None:
            return ChatParameters.of({name: value for name, value in self if name in _OF_CHAT}).query()
        if self.tools:
            raise ApiError(400, "tools need messages, since the chat template presents them.", "tools")
        return Query([self.prompt or self.content or ""], {})
