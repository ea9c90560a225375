"""From files and chats to rows: formats, columns, chat templates and tool calls."""
