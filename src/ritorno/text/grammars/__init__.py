"""Structured output. Each grammar is compiled, and its masks are made, in a process of its own.

llguidance's compilers recurse once for each rule or `$ref` that leads to another, and nothing can
stop one of its calls from outside. So a grammar of a few kilobytes can overflow any stack, or take
any time and memory, and only a process boundary keeps that from the other requests.
"""
