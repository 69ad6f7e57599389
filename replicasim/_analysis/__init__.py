"""Facts about a Program that passes and reports read. Nothing here changes one."""
