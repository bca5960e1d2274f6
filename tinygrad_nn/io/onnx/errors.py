"""The error for a model that no ONNX graph can represent."""


class ExportError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the model cannot be exported: {reason}")
