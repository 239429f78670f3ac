_MAX_CHARACTERS = 500


def one_line(cause: object) -> str:
    """Another library's message, or a file's, made fit for a refusal."""
    text = str(cause)
    return " ".join(text[:_MAX_CHARACTERS].split()) + ("..." if len(text) > _MAX_CHARACTERS else "")
