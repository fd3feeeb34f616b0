"""The recurrence whose state is a matrix: its definition, its chunked form, and the public function over both."""
