"""Lists a command's flags under headings."""

from typing import Any

from typer.core import TyperCommand

from ritorno.core.flag_values import ALIASES

# Each heading by its first flag. It holds those that are declared after that, up to the next.
_HEADINGS = {
    "host": "Server",
    "api_key": "Access",
    "shutdown_timeout": "Operations",
    "data_parallel_size": "Several engines",
    "model_option": "Model and device",
    "tensor_parallel_size": "One model on several devices",
    "max_model_len": "Limits and defaults of requests",
    "block_size": "Caches",
    "enforce_eager": "Graphs and speculation",
    "limit_mm_per_prompt": "Images",
    "chat_template": "Chat, tools and structured output",
    "runner": "Embeddings and reranking",
    "enable_lora": "Adapters",
    "revision": "Downloading and loading",
    "log_level": "Options",
}


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        heading, heading_of = "Options", dict[str | None, str]()
        takes_model = any(parameter.name == "model_option" for parameter in self.params)
        for parameter in self.get_params(ctx):
            name = parameter.name or ""
            heading_of[name] = heading = _HEADINGS.get(name, heading) if takes_model else heading
            if record := parameter.get_help_record(ctx):
                own = heading_of.get(ALIASES[name].flag, heading) if name in ALIASES else heading
                is_argument = parameter.param_type_name == "argument"
                groups.setdefault("Arguments" if is_argument else own, []).append(record)
        for heading, records in groups.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
