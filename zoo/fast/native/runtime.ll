; Runs plans. A lane is a list of calls, each stored as [kernel, number of arguments, arguments...], and ends with 0.
; A stage is two lanes that may run at the same time; the second may be null.
; The mailbox holds 0 when empty, a lane on offer to the worker thread, or 1 while the worker runs that lane.
; The word after it is not 0 while the worker is wanted. The compiler adds @pause, the processor's hint for a busy wait.

define internal void @run_lane(ptr %lane) {
start:
  br label %next
next:
  %call = phi ptr [%lane, %start], [%following, %run]
  %kernel = load ptr, ptr %call
  %finished = icmp eq ptr %kernel, null
  br i1 %finished, label %end, label %run
run:
  %count_at = getelementptr i64, ptr %call, i64 1
  %count = load i64, ptr %count_at
  %arguments = getelementptr i64, ptr %call, i64 2
  call void %kernel(ptr %arguments)
  %following = getelementptr i64, ptr %arguments, i64 %count
  br label %next
end:
  ret void
}

; Waits a few microseconds at most for the mailbox to change. Pausing leaves a shared core to its other hyperthread.
define internal void @linger(ptr %mailbox, i64 %seen) {
start:
  br label %wait
wait:
  %spins = phi i64 [0, %start], [%more_spins, %wait]
  call void @pause()
  %state = load atomic i64, ptr %mailbox monotonic, align 8
  %same = icmp eq i64 %state, %seen
  %more_spins = add i64 %spins, 1
  %early = icmp ult i64 %more_spins, 256
  %again = and i1 %same, %early
  br i1 %again, label %wait, label %end
end:
  ret void
}

define void @zoo_offer(ptr %lane, ptr %mailbox) {
  %offer = ptrtoint ptr %lane to i64
  store atomic i64 %offer, ptr %mailbox release, align 8
  ret void
}

; Takes the offer back and runs the lane if the worker has not begun.
; So it waits only for work in progress, and gives up the core if that takes long.
define void @zoo_collect(ptr %lane, ptr %mailbox, ptr %yield) {
start:
  %offer = ptrtoint ptr %lane to i64
  %attempt = cmpxchg ptr %mailbox, i64 %offer, i64 0 acq_rel acquire
  %taken_back = extractvalue {i64, i1} %attempt, 1
  br i1 %taken_back, label %alone, label %wait
alone:
  call void @run_lane(ptr %lane)
  ret void
wait:
  %spins = phi i64 [0, %start], [%more_spins, %busy], [%more_spins, %rest]
  %state = load atomic i64, ptr %mailbox acquire, align 8
  %finished = icmp eq i64 %state, 0
  br i1 %finished, label %end, label %busy
busy:
  call void @linger(ptr %mailbox, i64 %state)
  %more_spins = add i64 %spins, 1
  %long = icmp ugt i64 %spins, 16
  br i1 %long, label %rest, label %wait
rest:
  call void %yield()
  br label %wait
end:
  ret void
}

; The stages end with a null first lane. They run again and again while the counter's first word is below its second.
; Each pass adds 1 to the first. A kernel that lowers the second ends the run after its stage.
define void @zoo_run_plan(ptr %stages, ptr %counter, ptr %mailbox, ptr %yield) {
start:
  %stop_at = getelementptr i64, ptr %counter, i64 1
  br label %next
next:
  %stage = phi ptr [%stages, %start], [%stages, %again], [%following, %single], [%following, %double]
  %following = getelementptr i64, ptr %stage, i64 2
  %index = load i64, ptr %counter
  %stop = load i64, ptr %stop_at
  %more = icmp slt i64 %index, %stop
  br i1 %more, label %read, label %end
read:
  %first = load ptr, ptr %stage
  %finished = icmp eq ptr %first, null
  br i1 %finished, label %again, label %choose
again:
  %next_index = add i64 %index, 1
  store i64 %next_index, ptr %counter
  br label %next
choose:
  %second_at = getelementptr i64, ptr %stage, i64 1
  %second = load ptr, ptr %second_at
  %lonely = icmp eq ptr %second, null
  br i1 %lonely, label %single, label %double
single:
  call void @run_lane(ptr %first)
  br label %next
double:
  call void @zoo_offer(ptr %second, ptr %mailbox)
  call void @run_lane(ptr %first)
  call void @zoo_collect(ptr %second, ptr %mailbox, ptr %yield)
  br label %next
end:
  ret void
}

; The worker thread: runs the lanes on offer, until it is dismissed or has found none `patience` times in a row.
define void @zoo_help(ptr %mailbox, i64 %patience, ptr %yield) {
start:
  br label %look
look:
  %misses = phi i64 [0, %start], [0, %run], [%more_misses, %rest]
  %offer = load atomic i64, ptr %mailbox monotonic, align 8
  %offered = icmp ugt i64 %offer, 1
  br i1 %offered, label %claim, label %rest
claim:
  %attempt = cmpxchg ptr %mailbox, i64 %offer, i64 1 acq_rel acquire
  %claimed = extractvalue {i64, i1} %attempt, 1
  br i1 %claimed, label %run, label %rest
run:
  %lane = inttoptr i64 %offer to ptr
  call void @run_lane(ptr %lane)
  store atomic i64 0, ptr %mailbox release, align 8
  br label %look
rest:
  call void %yield()
  call void @linger(ptr %mailbox, i64 0)
  %more_misses = add i64 %misses, 1
  %patient = icmp ult i64 %more_misses, %patience
  %flag_at = getelementptr i64, ptr %mailbox, i64 1
  %flag = load atomic i64, ptr %flag_at monotonic, align 8
  %wanted = icmp ne i64 %flag, 0
  %stay = and i1 %patient, %wanted
  br i1 %stay, label %look, label %end
end:
  ret void
}

; Arguments: OUT, BOUNDS, n, and the state and `next_uint32` function of a numpy bit generator.
; Draws each OUT[i] below BOUNDS[i] as `numpy.random.randint` does: masked rejection, and no draw for a bound of 1.
define void @zoo_draw_below(ptr %arguments) {
start:
  %fields = load {ptr, ptr, i64, ptr, ptr}, ptr %arguments
  %out = extractvalue {ptr, ptr, i64, ptr, ptr} %fields, 0
  %bounds = extractvalue {ptr, ptr, i64, ptr, ptr} %fields, 1
  %n = extractvalue {ptr, ptr, i64, ptr, ptr} %fields, 2
  %state = extractvalue {ptr, ptr, i64, ptr, ptr} %fields, 3
  %next_uint32 = extractvalue {ptr, ptr, i64, ptr, ptr} %fields, 4
  br label %next
next:
  %i = phi i64 [0, %start], [%following, %keep]
  %more = icmp slt i64 %i, %n
  br i1 %more, label %prepare, label %end
prepare:
  %bound_at = getelementptr i64, ptr %bounds, i64 %i
  %bound = load i64, ptr %bound_at
  %highest = sub i64 %bound, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %highest, i1 false)
  %mask = lshr i64 -1, %zeros
  %choice = icmp sgt i64 %highest, 0
  br i1 %choice, label %draw, label %keep
draw:
  %bits = call i32 %next_uint32(ptr %state)
  %wide = zext i32 %bits to i64
  %candidate = and i64 %wide, %mask
  %fits = icmp ule i64 %candidate, %highest
  br i1 %fits, label %keep, label %draw
keep:
  %drawn = phi i64 [0, %prepare], [%candidate, %draw]
  %out_at = getelementptr i64, ptr %out, i64 %i
  store i64 %drawn, ptr %out_at
  %following = add i64 %i, 1
  br label %next
end:
  ret void
}

declare i64 @llvm.ctlz.i64(i64, i1)
