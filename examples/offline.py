"""Answers a few questions with no server, and says how the steps ran."""

from ritorno import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int8")
questions = ["What is the capital of France?", "Name a prime number above ten."]
chats = [[{"role": "user", "content": question}] for question in questions]
for result in llm.chat(chats, SamplingParams(temperature=0, max_tokens=30)):
    print(result.outputs[0].text)
print(llm.graph_report()["steps"])
