"""Operations on a loaded table that reuse the write path's steps."""
