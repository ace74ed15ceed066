"""The built-in `code` reward, which runs a response's program against its row's tests in the sandbox."""
