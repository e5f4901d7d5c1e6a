module {
  aie.device(npu2_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_1 = aie.tile(0, 1)
    %tile_0_2 = aie.tile(0, 2)
    %tile_0_3 = aie.tile(0, 3)
    func.func private @command_256_256(memref<256xi8>, memref<64xi32>) attributes {link_with = "command_b4a215a0838b.o"}
    func.func private @begin(memref<64xi32>, memref<1024xi8>, memref<896xi8>, i32) attributes {link_with = "example_35702a99a9bf.o"}
    func.func private @small(memref<256xi8>, memref<2048xi8>, memref<1024xi8>, memref<896xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    func.func private @stage(memref<2048xi8>, memref<8192xi8>, memref<896xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    func.func private @large(memref<256xi8>, memref<8192xi8>, memref<1024xi8>, memref<896xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    func.func private @finish(memref<1024xi8>, memref<896xi8>, memref<64xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    aie.objectfifo @x_0(%tile_0_0, {%tile_0_2, %tile_0_3}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<256xi8>>
    aie.objectfifo @y_0(%tile_0_1, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<128xi8>>
    aie.objectfifo @y_0_0(%tile_0_2, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @y_0_1(%tile_0_3, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @w_0(%tile_0_0, {%tile_0_1}, [12 : i32, 12 : i32]) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<4096xi8>>
    aie.objectfifo @w_0_cores(%tile_0_1, {%tile_0_2, %tile_0_3}, [12 : i32, 2 : i32, 2 : i32]) : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo.link [@y_0_0, @y_0_1] -> [@y_0]([0, 64] [])
    aie.objectfifo.link [@w_0] -> [@w_0_cores]([] [])
    %buffer_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "command_0_2"} : memref<64xi32>
    %buffer_state_0_2 = aie.buffer(%tile_0_2) {sym_name = "state_0_2"} : memref<896xi8>
    %buffer_sums_0_2 = aie.buffer(%tile_0_2) {sym_name = "sums_0_2"} : memref<1024xi8>
    %buffer_staged_0_2 = aie.buffer(%tile_0_2) {sym_name = "staged_0_2"} : memref<8192xi8>
    %buffer_command_0_3 = aie.buffer(%tile_0_3) {sym_name = "command_0_3"} : memref<64xi32>
    %buffer_state_0_3 = aie.buffer(%tile_0_3) {sym_name = "state_0_3"} : memref<896xi8>
    %buffer_sums_0_3 = aie.buffer(%tile_0_3) {sym_name = "sums_0_3"} : memref<1024xi8>
    %buffer_staged_0_3 = aie.buffer(%tile_0_3) {sym_name = "staged_0_3"} : memref<8192xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c40 = arith.constant 40 : index
      %c0_i32 = arith.constant 0 : i32
      %c16 = arith.constant 16 : index
      %c20 = arith.constant 20 : index
      %c17 = arith.constant 17 : index
      %c18 = arith.constant 18 : index
      %c19 = arith.constant 19 : index
      %c22 = arith.constant 22 : index
      %c48 = arith.constant 48 : index
      %c56 = arith.constant 56 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
        func.call @command_256_256(%1, %buffer_command_0_2) : (memref<256xi8>, memref<64xi32>) -> ()
        aie.objectfifo.release @x_0(Consume, 1)
        %2 = memref.load %buffer_command_0_2[%c40] : memref<64xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          func.call @begin(%buffer_command_0_2, %buffer_sums_0_2, %buffer_state_0_2, %c0_i32) : (memref<64xi32>, memref<1024xi8>, memref<896xi8>, i32) -> ()
          %5 = memref.load %buffer_command_0_2[%c16] : memref<64xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            %8 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<2048xi8>
            %9 = memref.load %buffer_command_0_2[%c20] : memref<64xi32>
            %10 = arith.index_cast %9 : i32 to index
            scf.for %11 = %c0 to %10 step %c1 {
              %12 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
              func.call @small(%12, %8, %buffer_sums_0_2, %buffer_state_0_2) : (memref<256xi8>, memref<2048xi8>, memref<1024xi8>, memref<896xi8>) -> ()
              aie.objectfifo.release @x_0(Consume, 1)
            }
            aie.objectfifo.release @w_0_cores(Consume, 1)
          }
          %13 = memref.load %buffer_command_0_2[%c17] : memref<64xi32>
          %14 = arith.index_cast %13 : i32 to index
          scf.for %15 = %c0 to %14 step %c1 {
            %16 = memref.load %buffer_command_0_2[%c18] : memref<64xi32>
            %17 = arith.index_cast %16 : i32 to index
            scf.for %18 = %c0 to %17 step %c1 {
              %19 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<2048xi8>
              func.call @stage(%19, %buffer_staged_0_2, %buffer_state_0_2) : (memref<2048xi8>, memref<8192xi8>, memref<896xi8>) -> ()
              aie.objectfifo.release @w_0_cores(Consume, 1)
            }
            %20 = memref.load %buffer_command_0_2[%c19] : memref<64xi32>
            %21 = arith.index_cast %20 : i32 to index
            scf.for %22 = %c0 to %21 step %c1 {
              %23 = memref.load %buffer_command_0_2[%c20] : memref<64xi32>
              %24 = arith.index_cast %23 : i32 to index
              scf.for %25 = %c0 to %24 step %c1 {
                %26 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
                func.call @large(%26, %buffer_staged_0_2, %buffer_sums_0_2, %buffer_state_0_2) : (memref<256xi8>, memref<8192xi8>, memref<1024xi8>, memref<896xi8>) -> ()
                aie.objectfifo.release @x_0(Consume, 1)
              }
            }
          }
          %27 = memref.load %buffer_command_0_2[%c22] : memref<64xi32>
          %28 = arith.index_cast %27 : i32 to index
          scf.for %29 = %c0 to %28 step %c1 {
            %30 = aie.objectfifo.acquire @y_0_0(Produce, 1) : memref<64xi8>
            func.call @finish(%buffer_sums_0_2, %buffer_state_0_2, %30) : (memref<1024xi8>, memref<896xi8>, memref<64xi8>) -> ()
            aie.objectfifo.release @y_0_0(Produce, 1)
          }
        }
        %31 = memref.load %buffer_command_0_2[%c48] : memref<64xi32>
        %32 = arith.index_cast %31 : i32 to index
        scf.for %33 = %c0 to %32 step %c1 {
          %34 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
          aie.objectfifo.release @x_0(Consume, 1)
        }
        %35 = memref.load %buffer_command_0_2[%c56] : memref<64xi32>
        %36 = arith.index_cast %35 : i32 to index
        scf.for %37 = %c0 to %36 step %c1 {
          %38 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<2048xi8>
          aie.objectfifo.release @w_0_cores(Consume, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 3072 : i32}
    aie.core(%tile_0_3) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c40 = arith.constant 40 : index
      %c1_i32 = arith.constant 1 : i32
      %c16 = arith.constant 16 : index
      %c20 = arith.constant 20 : index
      %c17 = arith.constant 17 : index
      %c18 = arith.constant 18 : index
      %c19 = arith.constant 19 : index
      %c22 = arith.constant 22 : index
      %c48 = arith.constant 48 : index
      %c56 = arith.constant 56 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
        func.call @command_256_256(%1, %buffer_command_0_3) : (memref<256xi8>, memref<64xi32>) -> ()
        aie.objectfifo.release @x_0(Consume, 1)
        %2 = memref.load %buffer_command_0_3[%c40] : memref<64xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          func.call @begin(%buffer_command_0_3, %buffer_sums_0_3, %buffer_state_0_3, %c1_i32) : (memref<64xi32>, memref<1024xi8>, memref<896xi8>, i32) -> ()
          %5 = memref.load %buffer_command_0_3[%c16] : memref<64xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            %8 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<2048xi8>
            %9 = memref.load %buffer_command_0_3[%c20] : memref<64xi32>
            %10 = arith.index_cast %9 : i32 to index
            scf.for %11 = %c0 to %10 step %c1 {
              %12 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
              func.call @small(%12, %8, %buffer_sums_0_3, %buffer_state_0_3) : (memref<256xi8>, memref<2048xi8>, memref<1024xi8>, memref<896xi8>) -> ()
              aie.objectfifo.release @x_0(Consume, 1)
            }
            aie.objectfifo.release @w_0_cores(Consume, 1)
          }
          %13 = memref.load %buffer_command_0_3[%c17] : memref<64xi32>
          %14 = arith.index_cast %13 : i32 to index
          scf.for %15 = %c0 to %14 step %c1 {
            %16 = memref.load %buffer_command_0_3[%c18] : memref<64xi32>
            %17 = arith.index_cast %16 : i32 to index
            scf.for %18 = %c0 to %17 step %c1 {
              %19 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<2048xi8>
              func.call @stage(%19, %buffer_staged_0_3, %buffer_state_0_3) : (memref<2048xi8>, memref<8192xi8>, memref<896xi8>) -> ()
              aie.objectfifo.release @w_0_cores(Consume, 1)
            }
            %20 = memref.load %buffer_command_0_3[%c19] : memref<64xi32>
            %21 = arith.index_cast %20 : i32 to index
            scf.for %22 = %c0 to %21 step %c1 {
              %23 = memref.load %buffer_command_0_3[%c20] : memref<64xi32>
              %24 = arith.index_cast %23 : i32 to index
              scf.for %25 = %c0 to %24 step %c1 {
                %26 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
                func.call @large(%26, %buffer_staged_0_3, %buffer_sums_0_3, %buffer_state_0_3) : (memref<256xi8>, memref<8192xi8>, memref<1024xi8>, memref<896xi8>) -> ()
                aie.objectfifo.release @x_0(Consume, 1)
              }
            }
          }
          %27 = memref.load %buffer_command_0_3[%c22] : memref<64xi32>
          %28 = arith.index_cast %27 : i32 to index
          scf.for %29 = %c0 to %28 step %c1 {
            %30 = aie.objectfifo.acquire @y_0_1(Produce, 1) : memref<64xi8>
            func.call @finish(%buffer_sums_0_3, %buffer_state_0_3, %30) : (memref<1024xi8>, memref<896xi8>, memref<64xi8>) -> ()
            aie.objectfifo.release @y_0_1(Produce, 1)
          }
        }
        %31 = memref.load %buffer_command_0_3[%c48] : memref<64xi32>
        %32 = arith.index_cast %31 : i32 to index
        scf.for %33 = %c0 to %32 step %c1 {
          %34 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<256xi8>
          aie.objectfifo.release @x_0(Consume, 1)
        }
        %35 = memref.load %buffer_command_0_3[%c56] : memref<64xi32>
        %36 = arith.index_cast %35 : i32 to index
        scf.for %37 = %c0 to %36 step %c1 {
          %38 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<2048xi8>
          aie.objectfifo.release @w_0_cores(Consume, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 3072 : i32}
    aie.runtime_sequence(%arg0: memref<2048xi8>, %arg1: memref<1597440xi8>, %arg2: memref<33280xi8>, %arg3: memref<256xi8>) {
      aiex.npu.dma_memcpy_nd(%arg3[0, 0, 0, 0][1, 1, 1, 256][0, 0, 0, 1]) {id = 0 : i64, metadata = @x_0} : memref<256xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 786432][0, 0, 0, 1]) {id = 4 : i64, metadata = @w_0} : memref<1597440xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 64, 2, 128][0, 128, 16640, 1]) {id = 8 : i64, metadata = @y_0, issue_token = true} : memref<33280xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][64, 4, 2, 256][0, 256, 1024, 1]) {id = 1 : i64, metadata = @x_0} : memref<2048xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 786432][1, 1, 1, 786432][0, 0, 0, 1]) {id = 5 : i64, metadata = @w_0} : memref<1597440xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 8192][1, 64, 2, 128][0, 128, 16640, 1]) {id = 9 : i64, metadata = @y_0, issue_token = true} : memref<33280xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][64, 4, 2, 256][0, 256, 1024, 1]) {id = 2 : i64, metadata = @x_0} : memref<2048xi8>
      aiex.npu.dma_wait {symbol = @y_0}
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 1572864][1, 1, 1, 24576][0, 0, 0, 1]) {id = 6 : i64, metadata = @w_0} : memref<1597440xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 16384][1, 2, 2, 128][0, 128, 16640, 1]) {id = 10 : i64, metadata = @y_0, issue_token = true} : memref<33280xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][2, 4, 2, 256][0, 256, 1024, 1]) {id = 3 : i64, metadata = @x_0} : memref<2048xi8>
      aiex.npu.dma_wait {symbol = @y_0}
      aiex.npu.dma_wait {symbol = @y_0}
    }
  }
}
