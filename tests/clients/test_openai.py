"""The official Python client."""

import openai
import pytest

PARIS = {"model": "any", "prompt": "The weather in Paris is", "temperature": 0.7, "top_p": 0.9, "seed": 42}


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused")


def test_a_seeded_request_gives_the_commands_text(client, shell):
    reply = client.completions.create(**PARIS, max_tokens=30)
    printed = shell('generate --prompt "The weather in Paris is" --temperature 0.7 --top-p 0.9 --seed 42 -n 30')
    assert PARIS["prompt"] + reply.choices[0].text + "\n" == printed
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 35)
    assert reply.model == client.models.list().data[0].id == "openai-community/gpt2"


def test_streamed_samples_join_to_the_plain_ones(client):
    texts = ["", "", ""]
    for chunk in client.completions.create(**PARIS, n=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in client.completions.create(**PARIS, n=3).choices]
    assert len(set(texts)) == 3


def test_an_echo_scores_the_prompt_and_the_continuation(client):
    [choice] = client.completions.create(**PARIS | {"temperature": 0}, echo=True, logprobs=1, max_tokens=1).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "The weather in Paris is getting"
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 20, 23]
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.top_logprobs[-1] == {" getting": pytest.approx(-3.347, abs=0.01)}


def test_errors_become_the_clients_exceptions(client, locked_url):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**PARIS, suffix="end")
    assert refusal.value.param == "suffix"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(base_url=f"{locked_url}/v1").completions.create(**PARIS)
